"""What `rp.Trainer` adds to a run: progress, checkpoints, TensorBoard."""
