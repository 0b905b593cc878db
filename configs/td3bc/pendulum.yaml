# Give recordings of Pendulum as --data.path. docs/benchmarks/scores.md has the results.
total_steps: 10_000
model:
  class_path: TD3BC
  init_args:
    lr: [[0, 2e-3], [100%, 0]]
    tau: 0.02
    hidden_sizes: [64, 64]
data:
  env: Pendulum-v1
