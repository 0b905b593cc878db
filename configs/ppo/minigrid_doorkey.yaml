# Needs the minigrid extra. The grid's codes are flattened and normalised, as in RL Baselines3 Zoo.
# `--data.wrappers [] --data.observation_keys [image]` uses the small CNN instead.
total_steps: 100_000
model:
  class_path: PPO
  init_args:
    gamma: 0.97
    normalize_advantages: false  # in a rollout without a reward it would blow the critic's noise up
    lr: [[0, 5e-4], [100%, 1e-4]]
    entropy_coeff: [[0, 0.01], [100%, 0]]
data:
  env: MiniGrid-DoorKey-5x5-v0
  wrappers:
    - FilterObservation: {filter_keys: [image]}
    - FlattenObservation
  minibatch_size: 64
