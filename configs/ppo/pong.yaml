# Atari with the standard preprocessing and the PPO paper's settings. Needs the atari extra.
total_steps: 10_000_000
model:
  class_path: PPO
  init_args:
    lr: [[0, 2.5e-4], [100%, 0]]
    clip_param: 0.1
    entropy_coeff: 0.01
data:
  env: ALE/Pong-v5
  env_kwargs: {frameskip: 1, repeat_action_probability: 0}
  wrappers:
    - AtariPreprocessing
    - FrameStackObservation: {stack_size: 4}
    - ClipReward: {min_reward: -1, max_reward: 1}
  num_envs: 8
  rollout_steps: 128
  minibatch_size: 256
  epochs: 4
