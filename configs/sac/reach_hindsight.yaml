# sac/reach with hindsight replay. docs/benchmarks/scores.md has the results.
total_steps: 10_000
model:
  class_path: SAC
  init_args:
    gamma: 0.95
    lr: [[0, 3e-3], [100%, 0]]
    tau: 0.05
    alpha: 0.1
    hidden_sizes: [64, 64]
data:
  env: rlpolicy/Reach-v0
  rollout_steps: 20
  updates_per_step: 0.25
  minibatch_size: 128
  hindsight: 0.8
