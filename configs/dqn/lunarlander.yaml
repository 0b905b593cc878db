# Needs the box2d extra. docs/benchmarks/scores.md has the results.
total_steps: 100_000
model:
  class_path: DQN
  init_args:
    lr: [[0, 1e-3], [100%, 0]]
    hidden_sizes: [128, 128]
    target_update_every: 100
    # The dynamics are nearly deterministic, so the Huber loss biases little, and it steadies the jumps of 100 at the end.
    huber_delta: 1
    grad_clip: 10
    exploration: {type: epsilon_greedy, epsilon: [[0, 1], [12%, 0.1], [100%, 0.02]]}
data:
  env: LunarLander-v3
  minibatch_size: 128
  updates_per_step: 0.5
  n_step: 3
