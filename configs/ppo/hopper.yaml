# Needs the mujoco extra.
total_steps: 1_000_000
model:
  class_path: PPO
  init_args:
    lr: [[0, 3e-4], [100%, 0]]
data:
  env: Hopper-v5
  num_envs: 8
  rollout_steps: 256
  minibatch_size: 64
  epochs: 10
