# Pendulum with only the angle, so the policy must remember. docs/benchmarks/scores.md has the results.
total_steps: 50_000
model:
  class_path: SAC
  init_args:
    memory: lstm
    memory_size: 32
    max_seq_len: 8
    use_prev_action: true
    gamma: 0.97
    lr: [[0, 1e-2], [100%, 0]]
    tau: 0.05
    alpha: 0.2
    hidden_sizes: [64, 64]
data:
  env: Pendulum-v1
  wrappers:
    - rlpolicy.envs.partial.KeepFeatures: {indices: [0, 1]}
  rollout_steps: 20
  updates_per_step: 0.1
  burn_in: 2
