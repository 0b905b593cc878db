# Give recordings of Pendulum as --data.path. docs/benchmarks/scores.md has the results.
total_steps: 20_000
model:
  class_path: IQL
  init_args:
    lr: [[0, 1e-3], [100%, 0]]
    hidden_sizes: [64, 64]
data:
  env: Pendulum-v1
