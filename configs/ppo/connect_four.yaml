# Masked self-play: one policy moves for both players. Needs the pettingzoo extra.
# Test it with: rlpolicy test --ckpt_path RUN --opponent random --episodes 1000
total_steps: 20_000
model:
  class_path: PPO
  init_args:
    gamma: 0.9
    lr: 1e-3
data:
  env: classic/connect_four-v3
