# CartPole, solved (a return of 500) in seconds. docs/benchmarks/scores.md has the results.
total_steps: 100_000
model:
  class_path: PPO
  init_args:
    lr: [[0, 1e-3], [100%, 0]]
data:
  env: CartPole-v1
  num_envs: 8
  rollout_steps: 128
  minibatch_size: 256
  epochs: 10
