# Self-play that beats a win-or-block script, which it never trains against. Needs the pettingzoo extra.
total_steps: 600_000
model:
  class_path: PPO
  init_args:
    encoder: rlpolicy.networks.connect_four:ColumnEncoder
    hidden_sizes: []
    critic_hidden_sizes: [64]
    gamma: 0.85
    lambda_: 0.6
    lr: [[0, 3e-3], [100%, 3e-4]]
    entropy_coeff: 0.08  # keeps the games varied
data:
  env: classic/connect_four-v3
  num_envs: 64
  rollout_steps: 32
  minibatch_size: 256
  epochs: 3
trainer:
  strategy: traced  # compiling would not repay its time
  eval_every_steps: 100_000
  eval_episodes: 50
  eval_opponents:
    random: random
    win_or_block: rlpolicy.envs.connect_four:win_or_block
