# Independent PPO: each of two agents has a CartPole and a policy of its own. Needs the pettingzoo extra.
total_steps: 200_000
model:
  class_path: MultiAgent
  init_args:
    policies:
      agent_0: &ppo
        class_path: PPO
        init_args:
          lr: [[0, 1e-3], [100%, 0]]
      agent_1: *ppo
data:
  env: rlpolicy/MultiCartPole-v0
  epochs: 4
