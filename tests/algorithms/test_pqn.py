import pytest
import torch
from gymnasium import spaces

import rlpolicy as rp
from rlpolicy.batch import MASK
from tests.algorithms.test_offline import Detour, zeroed
from tests.toys import Masked, fit


def test_the_targets_on_paper_bootstrap_from_the_best_legal_action():
    spaces_ = {"observation_space": spaces.Discrete(4), "action_space": spaces.Discrete(2)}
    policy = zeroed(rp.PQN(gamma=0.5, lambda_=0.5, hidden_sizes=[], **spaces_))
    policy.actor[0].weight.detach()[:] = torch.tensor([[0, 4, 8, 16], [2, 6, 12, 32]])
    steps = {
        "obs": [0, 1, 0, 1, 0],
        "new_obs": [1, 2, 1, 3, 3],
        "actions": [0, 0, 1, 1, 0],
        "rewards": [1.0] * 5,
        "truncateds": [False, True, False, False, False],
        "terminateds": [False, False, False, True, False],
        MASK: [[True, True], [True, False], [True, True], [True, True], [True, True]],
        f"new_{MASK}": [[True, False], [True, False], [True, True], [False, False], [True, True]],
    }
    batch = policy.postprocess_trajectory({name: torch.tensor(column) for name, column in steps.items()})
    assert batch["value_targets"].tolist() == [1 + (4 + 5) / 4, 1 + 8 / 2, 1 + (6 + 1) / 4, 1, 1 + 32 / 2]
    assert policy.training_step(batch, 0)["loss"].item() == pytest.approx((3.25**2 + 1 + 0.75**2 + 25 + 17**2) / 10)


def test_rollouts_bring_the_next_mask():
    class Checking(rp.PQN):
        def postprocess_rollout(self, rollout):
            self.seen = super().postprocess_rollout(rollout)
            return self.seen

    policy = Checking(gamma=1, lambda_=0, lr=0, hidden_sizes=[], normalize_observations=False)
    fit(policy, Masked, epochs=1)
    seen = policy.seen
    best = policy(seen["new_obs"].flatten(0, 1)).view(16, 2, 4).masked_fill(~seen[f"new_{MASK}"], -99).amax(-1)
    torch.testing.assert_close(seen["value_targets"], seen["rewards"] + best * ~seen["terminateds"])


@pytest.mark.slow
def test_random_play_teaches_the_optimal_values():
    policy = rp.PQN(gamma=0.5, lambda_=0, lr=[[0, 0.03], ["100%", 0]], hidden_sizes=[16], exploration="random")
    fit(policy, Detour, 25, epochs=4)
    torch.testing.assert_close(policy(torch.arange(2)), torch.tensor([[1.0, 2], [-4, 4]]), rtol=0, atol=0.1)
