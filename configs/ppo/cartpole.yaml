# CartPole, solved (a return of 500) in seconds. The sizes and rates are those of RL Baselines3 Zoo.
total_steps: 100_000
model:
  class_path: PPO
  init_args:
    gamma: 0.98
    lambda_: 0.8
    lr: [[0, 1e-3], [100%, 0]]
    clip_param: [[0, 0.2], [100%, 0]]
data:
  env: CartPole-v1
  num_envs: 8
  rollout_steps: 32
  minibatch_size: 256
  epochs: 20
