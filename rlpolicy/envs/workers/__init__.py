"""Environments in worker processes. Nothing here imports torch, so that a worker need not."""
