"""Recorded data: readers for each format, and our own recordings. Nothing here imports torch."""
