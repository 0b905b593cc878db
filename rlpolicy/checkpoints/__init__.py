"""The checkpoint file and its format."""
