# Needs the mujoco extra. docs/benchmarks/scores.md has the results.
total_steps: 100_000
model:
  class_path: SAC
  init_args:
    gamma: 0.98
    lr: [[0, 1e-3], [60%, 1e-3], [100%, 1e-4]]
    tau: 0.01
    alpha: 0.2
data:
  env: HalfCheetah-v5
  warmup_steps: 5000
