import gc
import math

import pytest
import torch
from torch._inductor.decomposition import select_decomp_table
from torch._inductor.output_code import CompiledFxGraph

from rlpolicy.garbage import without_garbage_collection
from rlpolicy.strategies.direct import DirectCalls
from rlpolicy.strategies.rewrites import quicker_operators, rational_tanh


def test_the_quick_tanh_is_right_to_a_few_roundings_at_every_size():
    x = torch.cat([torch.linspace(-12, 12, 200_001), torch.logspace(-30, 30, 1001)])
    torch.testing.assert_close(rational_tanh(x).double(), x.double().tanh(), rtol=5e-7, atol=0)
    assert rational_tanh(x).abs().max() == 1
    assert rational_tanh(torch.tensor([-math.inf, 0, 9, math.inf])).tolist() == [-1, 0, 1, 1]
    assert rational_tanh(torch.tensor(math.nan)).isnan()


def test_the_rewrites_do_not_reach_a_users_own_compiling():
    before = dict(select_decomp_table()), torch.compiler.config.cache_key_tag
    with quicker_operators():
        assert torch.ops.aten.tanh.default in select_decomp_table()
        assert torch.compiler.config.cache_key_tag != before[1]
    assert (select_decomp_table(), torch.compiler.config.cache_key_tag) == before


class Adding:
    """Stands in for a compiled graph, which adds its first argument to its second."""

    def __init__(self, results):
        self.results = results

    def current_callable(self, arguments):
        arguments[1].add_(arguments[0])
        arguments.clear()
        return self.results


@pytest.mark.parametrize(
    ("prepare", "results", "is_direct"),
    [(lambda x: x, [], True), (torch.clone, [], False), (lambda x: x, [torch.ones(())], False)],
    ids=["idle wrappers", "an input is copied", "there is a result"],
)
def test_wrappers_are_left_out_only_if_they_do_nothing(monkeypatch, prepare, results, is_direct):
    monkeypatch.setattr(CompiledFxGraph, "__call__", lambda graph, arguments: graph.current_callable(arguments))
    wrapped = []

    def wrapper(total, unused, amount):
        wrapped.append(CompiledFxGraph.__call__(Adding(results), [prepare(amount), total]))

    calls, first, second = DirectCalls(wrapper), torch.zeros(()), torch.zeros(())
    calls(3, first, torch.ones(()), torch.tensor(2.0))
    calls(2, second, torch.ones(()), torch.tensor(5.0))
    assert (first, second, calls.is_direct, len(wrapped)) == (6, 10, is_direct, 1 if is_direct else 5)


@pytest.mark.parametrize("was_enabled", [True, False])
def test_the_garbage_collector_is_left_as_it_was(was_enabled):
    (gc.enable if was_enabled else gc.disable)()
    try:
        with pytest.raises(ZeroDivisionError), without_garbage_collection():
            1 / gc.isenabled()
        assert gc.isenabled() == was_enabled
    finally:
        gc.enable()
