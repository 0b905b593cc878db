# docs/benchmarks/scores.md has the results.
total_steps: 500_000
model:
  class_path: PQN
  init_args:
    lambda_: 0.95
    lr: [[0, 1e-3], [100%, 0]]
    exploration: {type: epsilon_greedy, epsilon: [[0, 1], [20%, 0.2]]}
data:
  env: CartPole-v1
  num_envs: 32
  rollout_steps: 64
  minibatch_size: 128
  epochs: 4
