"""Adam written as tensor code that a graph can hold, on the state of a `torch.optim.Adam` or `AdamW`."""

from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer


def unsupported(optimizer: Optimizer) -> str | None:
    """Why `AdamTensors` cannot stand in for `optimizer`, if it cannot."""
    if type(optimizer) not in (torch.optim.Adam, torch.optim.AdamW):
        return f"the optimizer is {type(optimizer).__name__}, not Adam or AdamW"
    if optimizer._optimizer_step_pre_hooks or optimizer._optimizer_step_post_hooks:
        return "the optimizer has step hooks"
    for option in ("amsgrad", "maximize", "differentiable"):
        if any(group[option] for group in optimizer.param_groups):
            return f"Adam has {option}=True"
    if any(parameter.is_complex() for group in optimizer.param_groups for parameter in group["params"]):
        return "a parameter is complex"
    return None


def computed_once(*values: Tensor) -> tuple[Tensor, ...]:
    """The same values, stored. Else the compiler writes out their whole formula in each loop that reads them."""
    return torch.stack(values).unbind()


def flattened(tensors: Sequence[Tensor]) -> Tensor:
    """Tensors end to end, as one vector."""
    return torch.cat([tensor.reshape(-1) for tensor in tensors])


class Cohort:
    """Parameters of one group that Adam treats alike: they have the same settings, and have taken as many steps.

    Their moments lie end to end, so that each line of Adam is one operator for them all.
    """

    def __init__(self, group: str, parameters: list[Tensor]) -> None:
        self.group, self.parameters = group, parameters
        self.sizes = [parameter.numel() for parameter in parameters]
        self.means, self.squares, self.gradient = (parameters[0].new_zeros(sum(self.sizes)) for _ in range(3))
        self.numbers = torch.zeros(6, dtype=torch.float64, device=parameters[0].device)
        self._moments = [*self._shaped(self.means), *self._shaped(self.squares)]
        self._gradients = self._shaped(self.gradient)

    def _shaped(self, vector: Tensor) -> list[Tensor]:
        return [part.view(own.shape) for part, own in zip(vector.split(self.sizes), self.parameters, strict=True)]

    def load(self, settings: dict[str, Any], states: list[dict[str, Tensor]]) -> None:
        """Take the settings of an optimizer's group, and its state of each parameter."""
        self.eps, self.decay = float(settings["eps"]), float(settings["weight_decay"])
        self.is_decoupled = settings["decoupled_weight_decay"]
        self._step_counts = [state["step"] for state in states]
        self._stored = [state[name] for name in ("exp_avg", "exp_avg_sq") for state in states]
        torch._foreach_copy_(self._moments, self._stored)
        steps, betas = float(self._step_counts[0]), [float(beta) for beta in settings["betas"]]
        # β to the power of the coming step is carried along, so that the graph needs no `pow`.
        numbers = [steps, float(settings["lr"]), *betas, *(beta ** (steps + 1) for beta in betas)]
        self.numbers.copy_(torch.tensor(numbers, dtype=torch.float64))

    def store(self) -> None:
        """Give the optimizer its state back."""
        torch._foreach_copy_(self._stored, self._moments)
        torch._foreach_copy_(self._step_counts, [self.numbers[0]] * len(self._step_counts))

    def show_gradients(self) -> None:
        """Leave the last update's gradient in each `.grad`, where a callback would find it on the stock path."""
        for parameter, gradient in zip(self.parameters, self._gradients, strict=True):
            parameter.grad = gradient

    def step(self, gradient: Tensor, moves: Tensor) -> None:
        """One step along a flattened gradient. Unless it `moves`, nothing changes, whatever the gradient holds."""
        steps, betas, powers = self.numbers[0], self.numbers[2:4], self.numbers[4:]
        share = moves.double()
        rate, weights, corrections = self.numbers[1] * share, (1 - betas) * share, 1 - powers
        root = corrections[1].sqrt()
        factors = weights[0], weights[1], rate * root / corrections[0], self.eps * root + (1 - share), rate * self.decay
        mean_weight, square_weight, size, eps, shrinking = torch.stack(factors).to(self.means.dtype).unbind()
        self.numbers.copy_(
            torch.cat([(steps + share)[None], self.numbers[1:4], torch.where(moves, powers * betas, powers)])
        )

        gradient = self.gradient.copy_(torch.where(moves, gradient, 0))
        if self.decay and not self.is_decoupled:
            gradient = gradient + self.decay * flattened(self.parameters)
        self.means.lerp_(gradient, mean_weight)
        self.squares.lerp_(gradient * gradient, square_weight)
        change = self.means / (self.squares.sqrt() + eps) * size
        if self.decay and self.is_decoupled:
            change = change + shrinking * flattened(self.parameters)
        for parameter, own in zip(self.parameters, self._shaped(change), strict=True):
            parameter.sub_(own)


class AdamTensors:
    """An optimizer's trained parameters and their state, as cohorts. It holds the state from `load` to `store`.

    Attributes:
        parameters: Those of all cohorts, in order.
    """

    def __init__(self) -> None:
        self.cohorts: list[Cohort] = []
        self.parameters: list[Tensor] = []
        self._unreached: set[Tensor] = set()
        self._layout: list[Any] = []

    def load(self, optimizer: Optimizer, groups: Mapping[str, Sequence[Tensor]]) -> None:
        """Read an optimizer, which a scheduler or the stock path may have changed, for a policy's `groups`."""
        self.optimizer, self._groups, states = optimizer, groups, optimizer.state
        settings = self.optimizer.param_groups
        places = {parameter: place for place, own in enumerate(settings) for parameter in own["params"]}
        alike: dict[tuple[Any, ...], list[Tensor]] = {}
        for name, group in groups.items():
            for parameter in (parameter for parameter in group if parameter.requires_grad):
                place = places[parameter]
                steps = float((states[parameter] or self._begin_state(parameter, settings[place]))["step"])
                key = name, place, steps, parameter.dtype, parameter in self._unreached
                alike.setdefault(key, []).append(parameter)
        layout = [(key[0], [(id(p), p.shape, p.dtype) for p in own]) for key, own in alike.items()]
        if layout != self._layout:
            self._layout, self.cohorts = layout, [Cohort(key[0], own) for key, own in alike.items()]
            self.parameters = [parameter for own in alike.values() for parameter in own]
        for cohort, (_, place, *_) in zip(self.cohorts, alike, strict=True):
            cohort.load(settings[place], [states[parameter] for parameter in cohort.parameters])

    def _begin_state(self, parameter: Tensor, settings: Mapping[str, Any]) -> dict[str, Tensor]:
        device = parameter.device if settings["fused"] or settings["capturable"] else "cpu"  # as torch has it
        state, zeros = self.optimizer.state[parameter], torch.zeros_like(parameter)
        state.update(step=torch.zeros((), dtype=torch.float32, device=device), exp_avg=zeros, exp_avg_sq=zeros.clone())
        return state

    def store(self) -> None:
        """Give the optimizer its state back."""
        for cohort in self.cohorts:
            cohort.store()

    def gradients(self, loss: Tensor) -> tuple[dict[int, Tensor], list[bool]]:
        """By its index, the flattened gradient of each cohort that `loss` reaches whole; and whether it reaches
        each of `parameters`."""
        found = torch.autograd.grad(loss, self.parameters, allow_unused=True)
        gradients, start = {}, 0
        for index, cohort in enumerate(self.cohorts):
            own, start = found[start : start + len(cohort.parameters)], start + len(cohort.parameters)
            if all(gradient is not None for gradient in own):
                gradients[index] = flattened(own)
        return gradients, [gradient is not None for gradient in found]

    def split_by(self, reached: Sequence[bool]) -> bool:
        """Set apart the parameters that a loss does not reach, which Adam skips. Returns whether a cohort was split."""
        unreached = {parameter for parameter, flag in zip(self.parameters, reached, strict=True) if not flag}
        if all(len({parameter in unreached for parameter in cohort.parameters}) == 1 for cohort in self.cohorts):
            return False
        self.store()
        self._unreached = unreached
        self.load(self.optimizer, self._groups)
        return True
