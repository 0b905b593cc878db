# Needs the minigrid extra. The text `mission` is left out of the observation.
total_steps: 100_000
model:
  class_path: PPO
  init_args:
    gamma: 0.95
    lr: [[0, 1e-3], [100%, 0]]
    entropy_coeff: [[0, 0.03], [100%, 0]]
data:
  env: MiniGrid-DoorKey-5x5-v0
  observation_keys: [image]
  epochs: 6
  minibatch_size: 128
