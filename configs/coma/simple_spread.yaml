# Three agents with discrete actions cover three landmarks. Needs the pettingzoo extra.
total_steps: 1_000_000
model:
  class_path: COMA
  init_args:
    gamma: 0.9  # an episode lasts 25 steps
    lambda_: 0.5
    lr: [[0, 1e-3], [100%, 1e-4]]
    epsilon: 0.05
    entropy_coeff: [[0, 2e-3], [100%, 2e-4]]
    target_update_every: 50
    max_seq_len: 5
data:
  env: mpe/simple_spread-v4
  num_envs: 32
  rollout_steps: 25
  minibatch_size: 200
  epochs: 2
