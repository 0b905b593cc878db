"""The `rlpolicy` command."""
