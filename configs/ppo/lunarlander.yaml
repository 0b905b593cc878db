# Needs the box2d extra.
total_steps: 1_000_000
model:
  class_path: PPO
  init_args:
    gamma: 0.999
    lambda_: 0.98
    entropy_coeff: [[0, 0.01], [100%, 0]]
    lr: [[0, 1e-3], [100%, 0]]
data:
  env: LunarLander-v3
  num_envs: 16
  rollout_steps: 256
  minibatch_size: 256
  epochs: 10
