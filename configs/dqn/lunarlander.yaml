# Needs the box2d extra. docs/benchmarks/scores.md has the results.
total_steps: 100_000
model:
  class_path: DQN
  init_args:
    gamma: 0.997  # the reward for landing comes hundreds of steps later
    lr: [[0, 1e-3], [100%, 0]]
    hidden_sizes: [128, 128]
    layer_norm: true  # without it, one run of three collapsed at this gamma
    target_update_every: 50
    # The dynamics are nearly deterministic, so the Huber loss biases little, and it steadies the jumps of 100 at the end.
    huber_delta: 1
    grad_clip: 10
    exploration: {type: epsilon_greedy, epsilon: [[0, 1], [12%, 0.1], [100%, 0.02]]}
data:
  env: LunarLander-v3
  rollout_steps: 16
  minibatch_size: 128
  updates_per_step: 0.25
  n_step: 5
