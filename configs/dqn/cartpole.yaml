# CartPole from replay. docs/benchmarks/scores.md has the results.
total_steps: 50_000
model:
  class_path: DQN
  init_args:
    lr: [[0, 2e-3], [100%, 0]]
    hidden_sizes: [128, 128]
    target_update_every: 50
    # A fall is rare and costs a hundred. The noise keeps falls in the data.
    exploration: {type: epsilon_greedy, epsilon: [[0, 1], [10%, 0.3]]}
data:
  env: CartPole-v1
  minibatch_size: 128
  updates_per_step: 0.25
  n_step: 10
