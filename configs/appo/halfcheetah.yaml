# Needs the mujoco extra.
total_steps: 1_000_000
model:
  class_path: APPO
  init_args:
    gamma: 0.98
    lambda_: 0.9
    hidden_sizes: [128, 128]
    activation: relu
    log_std_init: -1.25
    lr: [[0, 3e-4], [100%, 0]]
data:
  env: HalfCheetah-v5
  num_envs: 8
  rollout_steps: 128
  minibatch_size: 128
  epochs: 10
  vectorization: runners
  policy_lag: 1
