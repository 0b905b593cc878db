# CartPole from replay. docs/dqn.md has the results.
total_steps: 50_000
model:
  class_path: DQN
  init_args:
    lr: [[0, 1e-3], [100%, 0]]
    hidden_sizes: [128, 128]
    target_update_every: 100
    exploration: {type: epsilon_greedy, epsilon: [[0, 1], [16%, 0.04]]}
data:
  env: CartPole-v1
  minibatch_size: 64
  updates_per_step: 0.5
  n_step: 5
