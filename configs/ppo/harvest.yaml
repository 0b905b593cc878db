# A grid game with action trees. scripts/compare_trees.py runs it in the three modes.
total_steps: 100_000
model:
  class_path: PPO
  init_args:
    action_tree: conditional
    gamma: 0.9
    lr: 1e-3
    hidden_sizes: [128, 128]
    activation: relu
data:
  env: rlpolicy/Harvest-v0
  minibatch_size: 256
  epochs: 4
