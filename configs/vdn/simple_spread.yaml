# Three agents with discrete actions cover three landmarks. Needs the pettingzoo extra.
total_steps: 100_000
model:
  class_path: VDN
  init_args:
    gamma: 0.9  # an episode lasts 25 steps
    lr: [[0, 2e-3], [100%, 2e-4]]
    exploration: {type: epsilon_greedy, epsilon: [[0, 1], [30%, 0.05]]}
    target_update_every: 50
    hidden_sizes: [128, 64]
    memory: null  # each agent sees every position
    use_prev_action: false
data:
  env: mpe/simple_spread-v4
  num_envs: 20
  minibatch_size: 128
  updates_per_step: 0.1
  n_step: 3
  buffer_size: 100_000
  iteration_steps: 4000
