# docs/benchmarks/scores.md has the results.
total_steps: 20_000
model:
  class_path: TD3
  init_args:
    gamma: 0.98
    lr: [[0, 2e-3], [100%, 0]]
    tau: 0.01
    hidden_sizes: [64, 64]
data:
  env: Pendulum-v1
