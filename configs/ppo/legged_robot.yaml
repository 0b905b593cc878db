# The usual PPO for legged robots, on 4,096 copies. Name your simulator with --env.
total_steps: 147_456_000  # 1,500 iterations
model:
  class_path: PPO
  init_args:
    hidden_sizes: [512, 256, 128]
    activation: elu
    log_std_init: 0.0
    lr: 1e-3
    lr_kl_target: 0.01
    entropy_coeff: 0.01
    vf_loss_coeff: 1.0
    vf_clip_param: 0.2
    grad_clip: 1.0
data:
  rollout_steps: 24
  minibatch_size: 24576  # a quarter of the rollout: 6 for each copy
  epochs: 5
