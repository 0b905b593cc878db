# Needs envpool. The recipe of ppo/legged_robot, cut down to a few minutes on one core.
# The actor sees `state`, and the critic `privileged_state`.
total_steps: 1_228_800
model:
  class_path: PPO
  init_args:
    hidden_sizes: [128, 128]
    activation: elu
    log_std_init: -2.3  # rewards are clipped at 0, and with more noise few steps earn one
    lr: 1e-3
    lr_kl_target: 0.01
    critic_lr: 1e-3  # the adapted rate is too low for the critic
    entropy_coeff: 0.0
    vf_loss_coeff: 1.0
    vf_clip_param: 0.2
    grad_clip: 1.0
data:
  env: envpool:Go1JoystickFlatTerrain-v1
  num_envs: 64
  rollout_steps: 192  # with few copies, a shorter rollout gives a gradient that is mostly noise
  minibatch_size: 3072
  epochs: 5
