# SAC with Discrete actions. docs/benchmarks/scores.md has the results.
total_steps: 50_000
model:
  class_path: SAC
  init_args:
    lr: [[0, 3e-3], [100%, 0]]
    tau: 0.02
    alpha: 0.2
    target_entropy: 0.4  # at the default of 0.62, the greedy policy scored 294 to 377
    hidden_sizes: [64, 64]
data:
  env: CartPole-v1
  rollout_steps: 16
  minibatch_size: 128
  updates_per_step: 0.25
  n_step: 10
