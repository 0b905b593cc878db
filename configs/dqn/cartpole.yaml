# CartPole from replay. docs/dqn.md has the results.
total_steps: 50_000
model:
  class_path: DQN
  init_args:
    lr: [[0, 2e-3], [100%, 0]]
    hidden_sizes: [128, 128]
    target_update_every: 50
    # Much noise and long windows keep falls in the data. Without them about one run in five ends up drifting away.
    exploration: {type: epsilon_greedy, epsilon: [[0, 1], [10%, 0.5]]}
data:
  env: CartPole-v1
  minibatch_size: 128
  updates_per_step: 0.25
  n_step: 20
