"""What every algorithm shares: acting, the update rule, counters and metrics."""
