"""Playing in environments: the steppers that act and step, and the collectors that turn their steps into rollouts."""
