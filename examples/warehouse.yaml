# rlpolicy fit --config examples/warehouse.yaml, from the repository's root. docs/guide/own-environment.md explains it.
total_steps: 200000
seed_everything: 0
model:
  class_path: PPO
  init_args:
    lr: 3e-4
data:
  env: examples/warehouse.py:Warehouse
  episode_metrics: {kpi.fill_rate: last, kpi.spoiled: sum}
  curriculum:
    volatility: [[0, 0.1], ["30%", 0.3]]
trainer:
  eval_every_steps: 25000
  eval_episodes: 30
  best_metric: kpi.fill_rate
