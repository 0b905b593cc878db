# Give recordings of Pendulum as --data.path. docs/benchmarks/scores.md has the results.
total_steps: 10_000
model:
  class_path: CQL
  init_args:
    lr: [[0, 1e-3], [100%, 0]]
    hidden_sizes: [64, 64]
    action_samples: 3
    conservative_weight: 5
data:
  env: Pendulum-v1
