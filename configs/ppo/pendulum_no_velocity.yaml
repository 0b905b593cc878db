# Pendulum with only the angle, so the policy must remember.
total_steps: 100_000
model:
  class_path: PPO
  init_args:
    memory: lstm
    max_seq_len: 8
    use_prev_action: true
    activation: relu
    log_std_init: 0
    entropy_coeff: 0.02
    vf_loss_coeff: 100  # the memory is shared, and learns the velocity from the critic's loss
    gamma: 0.93
    lambda_: 0.9
    lr: [[0, 2e-3], [100%, 0]]
data:
  env: Pendulum-v1
  wrappers:
    - rlpolicy.envs.partial.KeepFeatures: {indices: [0, 1]}
  num_envs: 4
  rollout_steps: 200
  minibatch_size: 128
