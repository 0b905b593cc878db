import torch
from torch import nn

from rlpolicy.networks.layers import orthogonal


def test_a_seed_gives_the_same_weights_on_any_number_of_threads():
    weights = []
    try:
        for threads in (1, 2):
            torch.set_num_threads(threads)
            torch.manual_seed(0)
            weights.append(orthogonal(nn.Linear(256, 256), 1).weight)
            assert torch.get_num_threads() == threads
    finally:
        torch.set_num_threads(1)
    assert torch.equal(*weights)
    torch.testing.assert_close(weights[0] @ weights[0].T, torch.eye(256))
