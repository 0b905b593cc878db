import gc
import math

import pytest
import torch
from torch._inductor.codegen.cpp import CppVecOverrides
from torch._inductor.decomposition import select_decomp_table
from torch._inductor.output_code import CompiledFxGraph

from rlpolicy.garbage import without_garbage_collection
from rlpolicy.strategies.direct import DirectCalls
from rlpolicy.strategies.inductor import compile_graph, has_compiler
from rlpolicy.strategies.rewrites import quicker_operators


@pytest.mark.skipif(not has_compiler(), reason="the fused path needs a C++ compiler")
def test_the_quick_tanh_is_right_to_a_few_roundings_at_every_size():
    edges = torch.tensor([-math.inf, 0, 9, math.inf, math.nan])
    x = torch.cat([edges, torch.linspace(-12, 12, 200_001), torch.logspace(-30, 30, 1001)])
    single, double, both = torch.empty_like(x), x.double(), x.double()

    def fill(x, single, double, both):
        single.copy_(x.tanh())
        double.tanh_()
        both.copy_(x.tanh())  # beside float64, a loop's vectors may have another type
        return ()

    tensors = x, single, double, both
    compile_graph(torch.fx.symbolic_trace(fill), list(tensors))(1, *tensors)
    wanted = x.double().tanh()
    for found, error in ((single.double(), 5e-7), (both, 5e-7), (double, 1e-14)):
        torch.testing.assert_close(found, wanted, rtol=error, atol=0, equal_nan=True)
    assert single[:4].tolist() == [-1, 0, 1, 1]
    assert single[5:].abs().max() == 1
    assert not torch.equal(single[5:], x[5:].tanh())


def test_the_rewrites_do_not_reach_a_users_own_compiling():
    def tables():
        return dict(select_decomp_table()), CppVecOverrides.tanh, torch.compiler.config.cache_key_tag

    before = tables()
    with quicker_operators():
        assert all(new != old for new, old in zip(tables(), before, strict=True))
    assert tables() == before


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
