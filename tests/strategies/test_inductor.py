import gc
import math

import pytest
import torch
from torch._dynamo.utils import counters

from rlpolicy.garbage import gc_paused
from rlpolicy.strategies import torch_internals
from rlpolicy.strategies.torch_internals import compile_graph, has_compiler


@pytest.mark.skipif(not has_compiler(), reason="the fused path needs a C++ compiler")
@pytest.mark.slow
def test_the_fast_forms_are_right_to_a_few_roundings_at_every_size_and_their_build_is_cached():
    edges = torch.tensor([-math.inf, 0, 9, math.inf, math.nan])
    x = torch.cat([edges, torch.linspace(-12, 12, 200_001), torch.logspace(-30, 30, 1001)])
    single, double, both, elu = torch.empty_like(x), x.double(), x.double(), torch.empty_like(x)

    def fill(x, single, double, both, elu, tall, sums, weights, product, slope):
        single.copy_(x.tanh())
        double.tanh_()
        both.copy_(x.tanh())  # beside float64, a loop's vectors may have another type
        elu.copy_(torch.nn.functional.elu(x))
        sums.copy_(tall.sum(0))
        product.copy_(torch.addmm(sums, tall, weights))
        slope.copy_(torch.ops.aten.elu_backward(x, 1, 1, 1, True, elu))
        return ()

    tall, sums = torch.arange(2.0**18).view(-1, 4) % 7, torch.empty(4)
    weights, product, slope = torch.arange(16.0).view(4, 4), torch.empty_like(tall), torch.empty_like(x)
    tensors = x, single, double, both, elu, tall, sums, weights, product, slope
    compile_graph(torch.fx.symbolic_trace(fill), tensors).bind(tensors)(1)
    wanted = x.double().tanh()
    for found, error in ((single.double(), 5e-7), (both, 5e-7), (double, 1e-14)):
        torch.testing.assert_close(found, wanted, rtol=error, atol=0, equal_nan=True)
    torch.testing.assert_close(elu, torch.nn.functional.elu(x), rtol=5e-7, atol=0, equal_nan=True)
    assert torch.equal(sums, tall.sum(0))
    assert torch.equal(product, tall @ weights + sums)
    torch.testing.assert_close(slope, x * torch.where(elu > 0, 1, elu + 1), equal_nan=True)
    assert single[:4].tolist() == [-1, 0, 1, 1]
    assert single[5:].abs().max() == 1
    assert not torch.equal(single[5:], x[5:].tanh())

    hits = counters["inductor"]["fxgraph_cache_hit"]  # the same build serves to check that a second is saved
    compile_graph(torch.fx.symbolic_trace(fill), tensors)
    assert counters["inductor"]["fxgraph_cache_hit"] == hits + 1


class Adding:
    """Stands in for a compiled graph, which adds its first argument to its second."""

    def __init__(self, results):
        self.results = results

    def current_callable(self, arguments):
        arguments[1].add_(arguments[0])
        arguments.clear()
        return self.results

    __call__ = current_callable


@pytest.mark.parametrize(
    ("prepare", "results", "skips_wrappers"),
    [(lambda x: x, [], True), (torch.clone, [], False), (lambda x: x, [torch.ones(())], False)],
    ids=["idle wrappers", "an input is copied", "there is a result"],
)
def test_wrappers_are_left_out_only_if_they_do_nothing(monkeypatch, prepare, results, skips_wrappers):
    wrapped = []

    def compile_with_a_wrapper(*_, inner_compile, **hooks):
        graph = inner_compile()
        return lambda total, unused, amount: wrapped.append(graph(prepare(amount), total))

    monkeypatch.setattr("torch._inductor.compile_fx.compile_fx_inner", lambda: Adding(results))
    monkeypatch.setattr(torch_internals, "_decompositions", lambda graph: {})
    monkeypatch.setattr(torch_internals, "_compile", compile_with_a_wrapper)
    calls, first, second = torch_internals.InductorExecutor(None, []), torch.zeros(()), torch.zeros(())
    calls.bind([first, torch.ones(()), torch.tensor(2.0)])(3)
    calls.bind([second, torch.ones(()), torch.tensor(5.0)])(2)
    assert (first, second, calls.skips_wrappers, len(wrapped)) == (6, 10, skips_wrappers, 1 if skips_wrappers else 5)


@pytest.mark.parametrize("was_enabled", [True, False])
def test_the_garbage_collector_is_left_as_it_was(was_enabled):
    (gc.enable if was_enabled else gc.disable)()
    try:
        with pytest.raises(ZeroDivisionError), gc_paused():
            1 / gc.isenabled()
        assert gc.isenabled() == was_enabled
    finally:
        gc.enable()
