"""What the tests of workers share."""

import torch

from tests.toys import History

WORKERS = {"vectorization": "workers", "num_workers": 2}


class RolloutLog(History):
    """Keeps all that callbacks are given."""

    def __init__(self):
        super().__init__()
        self.batches, self.episodes = [], []

    def on_rollout_end(self, trainer, policy, rollout):
        self.batches.append({name: dict(batch.map(torch.clone)) for name, batch in rollout.batches.items()})
        self.episodes += map(vars, rollout.episodes)
