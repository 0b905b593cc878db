"""The traced path's executor against eager torch, operator by operator and on whole functions."""

import itertools
import math
import weakref

import pytest
import torch
from torch.nn import functional as F

from rlpolicy.strategies import kernels
from rlpolicy.strategies.kernels import aten
from rlpolicy.strategies.static_graph import StaticExecutor, trace_operators

pytestmark = pytest.mark.filterwarnings("error")
TYPES = [torch.float32, torch.float64, torch.int64, torch.uint8, torch.bool, torch.bfloat16]
EDGES = torch.tensor([0, 1, -1, math.inf, -math.inf, math.nan, 100, -100])


def drawn(shape, dtype, layout, has_edges):
    if layout == "expanded":
        return drawn((), dtype, "plain", has_edges).expand(shape)
    values = 3 * torch.randn(shape[::-1] if layout == "transposed" else shape)
    if has_edges and dtype.is_floating_point:
        values = torch.where(torch.rand(values.shape) < 0.2, EDGES[torch.randint(8, values.shape)], values)
    values = (
        values > 0 if dtype == torch.bool else values.long().to(dtype) if dtype == torch.uint8 else values.to(dtype)
    )
    return values.permute(*reversed(range(values.dim()))) if layout == "transposed" and shape else values


def in_place(name):
    return lambda a, b: getattr(a.clone(), name)(b)


def gradient_of(function):
    def backward(a, b):
        a = a.detach().requires_grad_()
        output = function(a)
        return torch.autograd.grad(
            output,
            a,
            b.nan_to_num(math.nan, 9, -9).to(output.dtype).expand_as(a).reshape(-1)[: output.numel()].view_as(output),
        )[0]

    return backward


def places_in(a, b):
    return (b.nan_to_num().clamp(-9, 9).long() % a.shape[-1]).expand_as(a)


BINARY = ["add", "sub", "mul", "div", "eq", "ne", "lt", "le", "gt", "ge", "minimum", "maximum", "logical_and"]
BINARY += ["bitwise_and", "bitwise_or"]
UNARY = ["neg", "abs", "reciprocal", "sqrt", "exp", "expm1", "log", "log1p", "tanh", "relu", "sigmoid", "bitwise_not"]
OPERATORS = {name: getattr(torch, name) for name in BINARY}
OPERATORS |= {name: lambda a, b, name=name: getattr(torch, name)(a) for name in UNARY}
OPERATORS |= {name: in_place(name) for name in ("add_", "sub_", "mul_", "div_", "copy_", "fill_")}
OPERATORS |= {
    f"{name} {number}": lambda a, b, name=name, number=number: getattr(torch, name)(a, number)
    for name in ("add", "mul", "div", "rsub", "remainder", "pow", "eq", "lt", "clamp")
    for number in (2, 1, -3, 0.1, 300, True, 1e300, -math.inf)
}
OPERATORS |= {
    f"{name} {overload}": lambda a, b, name=name, overload=overload: getattr(getattr(aten, name), overload)(a, 1)
    for name, overload in itertools.product(BINARY[:10] + BINARY[-2:], ["Scalar"])
}
OPERATORS |= {
    "scaled sum": lambda a, b: torch.add(a, b, alpha=2),
    "clamp": lambda a, b: a.clamp(-1, 2) + a.clamp(max=1) + a.clamp(b, b + 1),
    "lerp_": lambda a, b: a.clone().lerp_(b, b.new_full((), 0.25)),
    "where": lambda a, b: torch.where(a > 0, a, b),
    "where one": lambda a, b: torch.where(a.reshape(-1)[0] > 0, a, b),
    "masked_fill_": lambda a, b: a.clone().masked_fill_(b > 0, 2),
    "cast": lambda a, b: a.nan_to_num().clamp(0, 9).to(b.dtype),
    "cat": lambda a, b: torch.cat([a, b.expand_as(a), a[:0]]) + torch.cat([a, a], -1).reshape(-1)[0],
    "stack": lambda a, b: torch.stack([a, b.expand_as(a)], -1),
    "sum": lambda a, b: a.sum(),
    "sum first": lambda a, b: a.sum(0, keepdim=True),
    "sum last": lambda a, b: a.sum(-1, dtype=b.dtype) if b.dtype == torch.float64 else a.sum(-1),
    "sum middle": lambda a, b: torch.stack([a, a]).sum(1),
    "argmax": lambda a, b: a.argmax(-1) + a.argmax(-1, keepdim=True)[..., 0],
    "log_softmax": lambda a, b: a.log_softmax(-1),
    "dot sum": lambda a, b: a.reshape(-1).dot(b.expand_as(a).reshape(-1)),
    "cumsum": lambda a, b: a.cumsum(0),
    "index": lambda a, b: a[places_in(a, b) % len(a) - 1],
    "index_select": lambda a, b: a.index_select(-1, places_in(a, b).reshape(-1)[:5]),
    "index_copy_": lambda a, b: a.clone().index_copy_(0, places_in(a, b).reshape(-1)[:1] % len(a), a[:1] * 2),
    "gather": lambda a, b: a.gather(-1, places_in(a, b)[..., :2]),
    "scatter_add": lambda a, b: a.scatter_add(-1, places_in(a, b), a),
    "mm": lambda a, b: a @ b.expand_as(a).t(),
    "mm transposed": lambda a, b: a.t() @ b.expand_as(a),
    "linear": lambda a, b: F.linear(a, b.expand_as(a)[:64], a[:64, 0]),
    "tanh backward": gradient_of(torch.tanh),
    "sigmoid backward": gradient_of(torch.sigmoid),
    "elu": lambda a, b: F.elu(a.clone(), inplace=True),
    "elu backward": gradient_of(F.elu),
    "log_softmax backward": gradient_of(lambda a: a.log_softmax(-1)),
    "slice backward": gradient_of(lambda a: a[..., 1::2]),
    "select backward": gradient_of(lambda a: a[-1]),
}
SHAPES = [((), ()), ((1,), (1,)), ((7,), ()), ((5, 1), (5, 1)), ((6, 3), (3,)), ((12, 9), (12, 9)), ((128, 64), (64,))]
SHAPES += [((1040, 64), ())]


def cases(count):
    """Mostly the types and layouts that losses have, and sometimes any."""
    for number in range(count):
        shapes = SHAPES[number % len(SHAPES)]
        first, second = (TYPES[index] for index in torch.randint(len(TYPES), (2,)))
        types = [(torch.float32,) * 2, (first, first), (first, second)][number // len(SHAPES) % 3]
        layouts = [["plain", "plain", "transposed", "expanded"][index] for index in torch.randint(4, (2,))]
        yield [
            (shape, dtype, layout, number % 5 == 0) for shape, dtype, layout in zip(shapes, types, layouts, strict=True)
        ]


@pytest.mark.slow
def test_each_kernel_gives_what_torch_does_for_any_types_layouts_and_edge_values(monkeypatch):
    used = set()
    for operator, kernel in kernels._KERNELS.items():

        def noting(*arguments, operator=operator, kernel=kernel):
            calls = kernel(*arguments)
            used.update([operator] if calls else [])
            return calls

        monkeypatch.setitem(kernels._KERNELS, operator, noting)
    for name, function in OPERATORS.items():
        for kinds in cases(48):
            first, second = ([drawn(*kind) for kind in kinds] for _ in range(2))
            try:
                found, wanted = function(*first), function(*second)
            except (RuntimeError, IndexError, NotImplementedError, OverflowError):
                continue  # torch has no such operation
            found = torch.empty(found.shape, dtype=found.dtype)
            executor = StaticExecutor(lambda out, a, b, function=function: out.copy_(function(a, b)))
            run = executor.bind([found, *first])
            assert executor.bind([found, *second]) == run  # so what runs was traced on other values
            run(1)
            # Terms of a long sum cancel, so its error is not relative to its result.
            is_long = "mm" in name or "sum" in name or name in ("linear", "scatter_add", "log_softmax backward")
            tolerance = {"rtol": 1e-5, "atol": 3e-4 * math.sqrt(second[0].numel()) if is_long else 1e-5}
            options = tolerance if wanted.dtype == torch.float32 else {}
            torch.testing.assert_close(found, wanted, equal_nan=True, msg=f"{name} {kinds}: {{}}".format, **options)
    assert used == set(kernels._KERNELS)


def check_against_eager(function, *inputs, repeats=3):
    """Check `function` against eager torch, from the same random numbers."""
    copies = [tensor.clone() for tensor in inputs]
    torch.manual_seed(1)
    executor = StaticExecutor(function)
    executor.bind(inputs)(repeats)
    state = torch.get_rng_state()
    torch.manual_seed(1)
    for _ in range(repeats):
        function(*copies)
    torch.testing.assert_close(inputs, copies, rtol=1e-4, atol=1e-5)
    assert torch.equal(state, torch.get_rng_state())
    return executor


def test_a_repeat_is_not_shared_across_a_change_or_between_types():
    def function(x, counts, out):
        before = x * 2
        x.add_(1)
        scratch, twin = x * 2, x * 2
        scratch.mul_(3)
        out.add_(before + scratch - twin + (counts * 1).div(2, rounding_mode="trunc") + counts * 1.0 / 2)

    check_against_eager(function, torch.ones(3), torch.tensor([1, 2, 3]), torch.zeros(3))


def test_a_constant_that_is_changed_is_made_anew_for_each_call():
    def function(x):
        made = [torch.zeros(2), torch.tensor([1.0, 2.0]), torch.ones_like(x), torch.arange(2.0)]
        for tensor in made:
            tensor[1:] += x[:1]
        x.add_(sum(made))

    check_against_eager(function, torch.ones(2))


def test_random_numbers_are_those_of_eager_torch_even_unused_ones():
    def function(x):
        torch.rand(2)
        x.add_(torch.randn(40) - torch.randn(40) + F.dropout(x) + torch.randint(5, ()))

    check_against_eager(function, torch.ones(40))


def test_a_network_with_batch_statistics_and_a_convolution_learns_alike():
    def function(images, kernel, mean, variance):
        weights = kernel.detach().requires_grad_()
        features = F.batch_norm(F.conv2d(images, weights), mean, variance, training=True)
        loss = F.mse_loss(F.max_pool2d(F.gelu(features), 2).flatten(1).softmax(-1), torch.zeros(4, 18))
        kernel.sub_(torch.autograd.grad(loss + F.layer_norm(features, [6])[0, 0, 0, 0], weights)[0])

    check_against_eager(function, torch.randn(4, 3, 8, 8), torch.randn(2, 3, 3, 3), torch.zeros(2), torch.ones(2))


def test_a_tall_minibatch_through_elu_gives_the_same_values_and_gradient():
    def function(x, weight, out):
        weights = weight.detach().requires_grad_()
        features = F.elu(F.linear(x, weights), inplace=True)
        out.copy_(features.detach())
        weight.sub_(torch.autograd.grad(features.square().mean(), weights)[0])

    check_against_eager(function, 3 * torch.randn(24_000, 3), torch.randn(31, 3), torch.zeros(24_000, 31))


@pytest.mark.slow
def test_random_programs_with_views_and_changes_in_place_match_eager_torch():
    steps = [
        lambda a, b: a * 0.5 + b,
        lambda a, b: (a - b).tanh(),
        lambda a, b: a.T,
        lambda a, b: a.mul_(0.9),
        lambda a, b: a.copy_(b.clone()),
        lambda a, b: a[1:].add_(b[:1].clone()).new_ones(8, 8),
        lambda a, b: (a @ b.T).tanh(),
        lambda a, b: torch.where(a.sum() > 1e9, b, a),
    ]
    for program in torch.randint(1000, (150, 14, 3)).tolist():

        def function(x, y, program=program):
            values = [x, y]
            for step, first, second in program:
                values.append(steps[step % len(steps)](values[first % len(values)], values[second % len(values)]))
            x.copy_(values[-1] - values[-2])

        check_against_eager(function, torch.randn(8, 8), torch.randn(8, 8), repeats=2)


def test_inputs_that_move_or_come_to_share_memory_are_followed():
    def function(a, b, out):
        first = b + 1
        a.add_(1)
        out.copy_(first * 10 + (b + 1))

    executor, out, whole = StaticExecutor(function), torch.zeros(()), torch.zeros(2)
    executor.bind([torch.zeros(()), torch.zeros(()), out])(1)
    executor.bind([torch.zeros(()), torch.ones(()), out])(1)
    assert out == 22
    executor.bind([whole[1], whole[1], out])(1)
    assert out == 12


@pytest.mark.parametrize("place", [-1, 3])
@pytest.mark.parametrize("select", [torch.index_select, torch.gather])
def test_an_index_out_of_range_is_an_error_as_in_torch(select, place):
    index = torch.tensor([0])
    run = StaticExecutor(lambda x, index: x[:1].copy_(select(x, 0, index))).bind([torch.ones(3), index])
    index.fill_(place)
    with pytest.raises((IndexError, ValueError)):
        run(1)


def test_tracing_changes_nothing_even_if_the_function_fails():
    def function(x):
        x[:1].add_(torch.rand(1))
        x.mul_(2).nonzero()

    x, state = torch.ones(2), torch.get_rng_state()
    with pytest.raises(Exception, match="depends on the data"):
        trace_operators(function, [x])
    assert x.tolist() == [1, 1]
    assert torch.equal(state, torch.get_rng_state())


def test_a_large_input_is_let_go_between_iterations():
    executor, out, large = StaticExecutor(lambda x, out: out.copy_(x.sum())), torch.zeros(()), torch.ones(2**20)
    executor.bind([large, out])(1)
    memory = weakref.ref(large.untyped_storage())
    executor.release()
    large = torch.full((2**20,), 2.0)
    assert memory() is None
    executor.bind([large, out])(1)
    assert out == 2**21


@pytest.mark.skipif(not torch.backends.mkldnn.is_available(), reason="this torch has no oneDNN")
def test_onednns_product_reads_every_layout():
    """Only some processors choose it, so it is called directly."""

    def layouts(*shape):
        spaced = torch.randn(*shape, 2)[..., 1]
        cut = torch.randn([size + 3 for size in shape])[(slice(3, None),) * len(shape)]
        usual = [drawn(shape, torch.float32, layout, False) for layout in ("plain", "transposed", "expanded")]
        return [*usual, spaced, cut, torch.randn(shape[-1]).expand(shape)]

    for left, right, bias in itertools.product(layouts(40, 24), layouts(24, 16), [None, *layouts(16)]):
        wanted = left @ right + (0 if bias is None else bias)
        torch.testing.assert_close(kernels.onednn_product(left, right, bias), wanted, rtol=1e-4, atol=1e-3)
