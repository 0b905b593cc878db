# Three agents with discrete actions cover three landmarks. Needs the pettingzoo extra.
total_steps: 200_000
model:
  class_path: QMIX
  init_args:
    gamma: 0.9  # an episode lasts 25 steps
    lambda_: 0.6
    lr: [[0, 2e-3], [100%, 2e-4]]
    exploration: {type: epsilon_greedy, epsilon: [[0, 1], [30%, 0.05]]}
    target_update_every: 50
    memory_size: 32
    max_seq_len: 5
data:
  env: mpe/simple_spread-v4
  num_envs: 25
  minibatch_size: 125
  updates_per_step: 0.04
  buffer_size: 100_000
  iteration_steps: 4000
