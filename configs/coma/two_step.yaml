# The two-step game of the QMIX paper: 7 is the safe choice, 8 the best. Needs the pettingzoo extra.
total_steps: 50_000
model:
  class_path: COMA
  init_args:
    epsilon: [[0, 0.5], [50%, 0.02]]
    max_seq_len: 2
data:
  env: rlpolicy/TwoStep-v0
  rollout_steps: 32
  epochs: 4
  minibatch_size: 64
