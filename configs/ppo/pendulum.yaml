# Continuous actions, with no extra to install.
total_steps: 60_000
model:
  class_path: PPO
  init_args:
    gamma: 0.95
    lambda_: 0.8
    activation: relu
    lr: [[0, 1e-3], [100%, 0]]
    critic_lr: [[0, 3e-3], [100%, 0]]
data:
  env: Pendulum-v1
  minibatch_size: 128
