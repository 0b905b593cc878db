# Three agents with continuous actions cover three landmarks. Needs the pettingzoo extra.
total_steps: 1_000_000
model:
  class_path: MAPPO
  init_args:
    gamma: 0.9  # an episode lasts 25 steps
    lr: [[0, 7e-4], [100%, 0]]
data:
  env: mpe/simple_spread-v4
  env_kwargs: {continuous_actions: true}
  num_envs: 64
  rollout_steps: 25
  minibatch_size: 400
  epochs: 5
