# Needs envpool. The recipe of ppo/legged_robot, cut down to a few minutes on one core.
# The actor sees `state`, and the critic `privileged_state`.
total_steps: 1_228_800
model:
  class_path: PPO
  init_args:
    hidden_sizes: [128, 128]
    activation: elu
    log_std_init: -1.6  # rewards are clipped at 0, and with more noise hardly any step earns one
    lr: 1e-3
    lr_kl_target: 0.01
    critic_lr: 1e-3  # small minibatches drive the adapted rate down to 1e-4, at which the critic lags
    entropy_coeff: 0.01
    vf_loss_coeff: 1.0
    vf_clip_param: 0.2
    grad_clip: 1.0
data:
  env: envpool:Go1JoystickFlatTerrain-v1
  num_envs: 64
  rollout_steps: 24
  minibatch_size: 384
  epochs: 5
