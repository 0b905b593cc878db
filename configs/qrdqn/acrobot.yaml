# docs/benchmarks/scores.md has the results.
total_steps: 100_000
model:
  class_path: QRDQN
  init_args:
    lr: [[0, 1e-3], [30%, 1e-3], [100%, 0]]
    hidden_sizes: [128, 128]
    quantiles: 10
    target_update_every: 100
    normalize_observations: false  # standardised, the runs that we tried hardly ever found the goal
    exploration: {type: epsilon_greedy, epsilon: [[0, 1], [5%, 0.1], [100%, 0.02]]}
data:
  env: Acrobot-v1
  rollout_steps: 16
  minibatch_size: 128
  updates_per_step: 0.25
  n_step: 3
