# Continuous actions, with no extra to install.
total_steps: 200_000
model:
  class_path: PPO
  init_args:
    gamma: 0.95
    lr: [[0, 1e-3], [100%, 0]]
data:
  env: Pendulum-v1
  minibatch_size: 256
