# Few, large updates, which make the run short. docs/benchmarks/scores.md has the results.
total_steps: 20_000
model:
  class_path: TQC
  init_args:
    gamma: 0.98
    lr: [[0, 1e-2], [100%, 0]]
    tau: 0.05
    alpha: 0.2
    hidden_sizes: [64, 64]
data:
  env: Pendulum-v1
  rollout_steps: 20
  minibatch_size: 128
  updates_per_step: 0.25
