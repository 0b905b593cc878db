"""Several policies in one environment."""
