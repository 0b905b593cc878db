"""Reports on finished and running runs. Nothing here imports torch or Lightning, so the command starts at once."""
