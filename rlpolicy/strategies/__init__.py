"""The fused strategy."""
