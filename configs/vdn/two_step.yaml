# The two-step game of the QMIX paper, played at random as there: 7 is the safe choice, 8 the best.
# Needs the pettingzoo extra.
total_steps: 10_000
model:
  class_path: VDN
  init_args:
    exploration: {type: epsilon_greedy, epsilon: 1.0}
    target_update_every: 100
    memory: null
    use_prev_action: false
data:
  env: rlpolicy/TwoStep-v0
  num_envs: 8
  minibatch_size: 64
  updates_per_step: 0.25
  buffer_size: 10_000
