"""Adam written as tensor code that a graph can hold, on the state of a `torch.optim.Adam` or `AdamW`."""

from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer

from rlpolicy.policy.rates import set_rate
from rlpolicy.strategies.torch_internals import has_step_hooks


def unsupported_optimizer_reason(optimizer: Optimizer) -> str | None:
    """Why `FlatAdam` cannot stand in for `optimizer`, or `None` if it can."""
    if type(optimizer) not in (torch.optim.Adam, torch.optim.AdamW):
        return f"the optimizer is {type(optimizer).__name__}, not Adam or AdamW"
    if has_step_hooks(optimizer):
        return "the optimizer has step hooks"
    for option in ("amsgrad", "maximize", "differentiable"):
        if any(group[option] for group in optimizer.param_groups):
            return f"Adam has {option}=True"
    if any(parameter.is_complex() for group in optimizer.param_groups for parameter in group["params"]):
        return "a parameter is complex"
    return None


def flatten(tensors: Sequence[Tensor]) -> Tensor:
    """The tensors end to end, as one vector."""
    return torch.cat([tensor.reshape(-1) for tensor in tensors])


class ParameterBucket:
    """Parameters of one group that have the same Adam settings and have taken the same number of steps.

    Their moments lie end to end in one vector, so that each line of Adam is one operator for them all.

    Attributes:
        group: The name of their group in the policy's `parameter_groups()`.
        size: The number of their elements.
    """

    def __init__(self, group: str, parameters: list[Tensor]) -> None:
        self.group, self.parameters = group, parameters
        self._sizes = [parameter.numel() for parameter in parameters]
        self.size, self.dtype = sum(self._sizes), parameters[0].dtype
        self._exp_avg, self._exp_avg_sq, self._gradient = (parameters[0].new_zeros(self.size) for _ in range(3))
        # The step count, the learning rate, β₁, β₂, and β₁ and β₂ to the power of the coming step.
        self._scalars = torch.zeros(6, dtype=torch.float64, device=parameters[0].device)
        self._moment_views = [*self._unflatten(self._exp_avg), *self._unflatten(self._exp_avg_sq)]
        self._gradient_views = self._unflatten(self._gradient)

    def _unflatten(self, vector: Tensor) -> list[Tensor]:
        pieces = zip(vector.split(self._sizes), self.parameters, strict=True)
        return [piece.view(parameter.shape) for piece, parameter in pieces]

    def load(self, settings: dict[str, Any], states: Sequence[Mapping[str, Tensor]]) -> None:
        """Copy in the settings of one of an optimizer's `param_groups`, and its state of each parameter."""
        self._eps, self._weight_decay = float(settings["eps"]), float(settings["weight_decay"])
        self._settings, self._loaded_rate = settings, float(settings["lr"])
        self._is_decoupled = settings["decoupled_weight_decay"]
        self._optimizer_steps = [state["step"] for state in states]
        self._optimizer_moments = [state[name] for name in ("exp_avg", "exp_avg_sq") for state in states]
        torch._foreach_copy_(self._moment_views, self._optimizer_moments)
        steps, betas = float(self._optimizer_steps[0]), [float(beta) for beta in settings["betas"]]
        powers = [beta ** (steps + 1) for beta in betas]  # kept as running products, so the graph needs no `pow`
        self._scalars.copy_(torch.tensor([steps, self._loaded_rate, *betas, *powers], dtype=torch.float64))

    @property
    def rate(self) -> Tensor:
        """The learning rate, which an update may change in place."""
        return self._scalars[1]

    def store(self) -> None:
        """Copy the moments, the step count and the rate back into the optimizer."""
        if (rate := self.rate.item()) != self._loaded_rate:
            set_rate(self._settings, rate)
        torch._foreach_copy_(self._optimizer_moments, self._moment_views)
        torch._foreach_copy_(self._optimizer_steps, [self._scalars[0]] * len(self._optimizer_steps))

    def publish_gradients(self) -> None:
        """Leave the last update's gradient in each `.grad`, where a callback would find it on the stock path."""
        for parameter, gradient in zip(self.parameters, self._gradient_views, strict=True):
            parameter.grad = gradient

    def step(self, gradient: Tensor, enabled: Tensor) -> None:
        """Take one step along a flat gradient. Unless `enabled`, nothing changes, even if the gradient is NaN."""
        steps, betas, powers = self._scalars[0], self._scalars[2:4], self._scalars[4:]
        gate = enabled.double()  # a graph cannot branch, so a step that is skipped is multiplied by 0
        lr, moment_rates, bias_corrections = self._scalars[1] * gate, (1 - betas) * gate, 1 - powers
        root = bias_corrections[1].sqrt()
        factors = [
            moment_rates[0],
            moment_rates[1],
            lr * root / bias_corrections[0],
            self._eps * root + (1 - gate),  # never 0 in a step that is skipped
            lr * self._weight_decay,
        ]
        avg_rate, sq_rate, step_size, eps, decay = torch.stack(factors).to(self.dtype).unbind()
        self._scalars.copy_(
            torch.cat([(steps + gate)[None], self._scalars[1:4], torch.where(enabled, powers * betas, powers)])
        )

        gradient = self._gradient.copy_(torch.where(enabled, gradient, 0))
        if self._weight_decay and not self._is_decoupled:
            gradient = gradient + self._weight_decay * flatten(self.parameters)
        self._exp_avg.lerp_(gradient, avg_rate)
        self._exp_avg_sq.lerp_(gradient * gradient, sq_rate)
        change = self._exp_avg / (self._exp_avg_sq.sqrt() + eps) * step_size
        if self._weight_decay and self._is_decoupled:
            change = change + decay * flatten(self.parameters)
        for parameter, own_change in zip(self.parameters, self._unflatten(change), strict=True):
            parameter.sub_(own_change)


class FlatAdam:
    """An optimizer's trained parameters and their state, in buckets. It owns that state from `load` to `store`.

    Attributes:
        parameters: Those of all buckets, in order.
    """

    def __init__(self) -> None:
        self.buckets: list[ParameterBucket] = []
        self.parameters: list[Tensor] = []
        self._unused: set[Tensor] = set()
        self._layout: list[Any] = []

    def load(self, optimizer: Optimizer, groups: Mapping[str, Sequence[Tensor]]) -> None:
        """Copy in an optimizer's settings and state, which a scheduler, a hook or the stock path may have changed.

        The buckets are kept if their parameters are the same, so that a traced graph stays valid.
        """
        self._optimizer, self._groups = optimizer, groups
        settings = optimizer.param_groups
        settings_index = {parameter: index for index, own in enumerate(settings) for parameter in own["params"]}
        by_key: dict[tuple[Any, ...], list[Tensor]] = {}
        for name, group in groups.items():
            for parameter in group:
                if parameter.requires_grad:
                    index = settings_index[parameter]
                    state = optimizer.state[parameter] or self._init_state(parameter, settings[index])
                    key = name, index, float(state["step"]), parameter.dtype, parameter in self._unused
                    by_key.setdefault(key, []).append(parameter)
        layout = [(key[0], [(id(p), p.shape, p.dtype) for p in members]) for key, members in by_key.items()]
        if layout != self._layout:
            self._layout = layout
            self.buckets = [ParameterBucket(key[0], members) for key, members in by_key.items()]
            self.parameters = [parameter for members in by_key.values() for parameter in members]
        for bucket, (_, index, *_) in zip(self.buckets, by_key, strict=True):
            bucket.load(settings[index], [optimizer.state[parameter] for parameter in bucket.parameters])

    def _init_state(self, parameter: Tensor, settings: Mapping[str, Any]) -> dict[str, Tensor]:
        device = parameter.device if settings["fused"] or settings["capturable"] else "cpu"  # as torch has it
        state, zeros = self._optimizer.state[parameter], torch.zeros_like(parameter)
        state.update(step=torch.zeros((), dtype=torch.float32, device=device), exp_avg=zeros, exp_avg_sq=zeros.clone())
        return state

    def store(self) -> None:
        """Copy the state back into the optimizer."""
        for bucket in self.buckets:
            bucket.store()

    def gradients(self, loss: Tensor) -> tuple[dict[int, Tensor], list[bool]]:
        """The flat gradient of each bucket by its index, and whether `loss` uses each of `parameters`.

        A bucket is left out unless the loss uses all of its parameters.
        """
        found = torch.autograd.grad(loss, self.parameters, allow_unused=True)
        gradients, start = {}, 0
        for index, bucket in enumerate(self.buckets):
            own = found[start : start + len(bucket.parameters)]
            start += len(bucket.parameters)
            if all(gradient is not None for gradient in own):
                gradients[index] = flatten(own)
        return gradients, [gradient is not None for gradient in found]

    def split_off_unused(self, used: Sequence[bool]) -> bool:
        """Give the parameters that the loss does not use buckets of their own, because Adam must skip them.

        Returns whether a bucket was split.
        """
        unused = {parameter for parameter, is_used in zip(self.parameters, used, strict=True) if not is_used}
        if all(len({parameter in unused for parameter in bucket.parameters}) == 1 for bucket in self.buckets):
            return False
        self.store()
        self._unused = unused
        self.load(self._optimizer, self._groups)
        return True
