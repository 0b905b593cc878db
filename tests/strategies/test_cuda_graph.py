"""What a capture needs that can be tested with no GPU."""

import torch
from torch.autograd.graph import get_gradient_edge

from rlpolicy.strategies.cuda_graph import as_new_leaf


def test_a_captured_step_moves_the_weights_but_avoids_the_nodes_that_ddp_keeps():
    weight = torch.nn.Parameter(torch.tensor([3.0]))
    kept, leaf = get_gradient_edge(weight).node, as_new_leaf(weight)
    assert get_gradient_edge(leaf).node is not kept
    [gradient] = torch.autograd.grad(leaf.square().sum(), [leaf])
    with torch.no_grad():
        leaf.sub_(gradient)
    assert weight.item() == -3
