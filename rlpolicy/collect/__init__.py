"""Acting in environments: collectors for training, and the steppers that evaluation shares with them."""
