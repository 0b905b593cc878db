# Give recordings of CartPole as --data.path. docs/benchmarks/scores.md has the results.
total_steps: 5000
model:
  class_path: BC
  init_args:
    lr: [[0, 1e-3], [100%, 0]]
data:
  env: CartPole-v1
