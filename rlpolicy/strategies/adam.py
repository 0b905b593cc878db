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
    return None


def _counts_on_device(group: Mapping[str, Any]) -> bool:
    """Whether torch keeps the step counts of this group beside its weights, and not on the CPU."""
    return bool(group["fused"] or group["capturable"])


def computed_once(*values: Tensor) -> tuple[Tensor, ...]:
    """The same values, stored. Else the compiler writes out their whole formula in each loop that reads them."""
    return torch.stack(values).unbind()


class AdamTensors:
    """The optimizer's own weights and moments, with its step counts and learning rates as vectors."""

    def __init__(self, optimizer: Optimizer) -> None:
        self.optimizer = optimizer

    def load(self, groups: Mapping[str, Sequence[Tensor]]) -> None:
        """Read the optimizer, which a scheduler or the stock path may have changed, for a policy's `groups`."""
        self.parameters: list[Tensor] = []
        self.members: dict[str, list[int]] = {}
        for name, group in groups.items():
            learning = [parameter for parameter in group if parameter.requires_grad]
            self.members[name] = list(range(len(self.parameters), len(self.parameters) + len(learning)))
            self.parameters += learning
        owners = {id(parameter): group for group in self.optimizer.param_groups for parameter in group["params"]}
        self.settings: list[dict[str, Any]] = [owners[id(parameter)] for parameter in self.parameters]
        states = [self.optimizer.state[parameter] for parameter in self.parameters]
        for parameter, state, settings in zip(self.parameters, states, self.settings, strict=True):
            if not state:
                zeros, place = torch.zeros_like(parameter), parameter.device if _counts_on_device(settings) else "cpu"
                step = torch.zeros((), dtype=torch.float32, device=place)
                state.update(step=step, exp_avg=zeros, exp_avg_sq=zeros.clone())
        self.means = [state["exp_avg"] for state in states]
        self.squares = [state["exp_avg_sq"] for state in states]
        self._step_counts = [state["step"] for state in states]
        device = self.parameters[0].device
        self.steps = torch.stack([step.to(device, non_blocking=True) for step in self._step_counts]).double()
        rates = [(float(group["lr"]), *map(float, group["betas"])) for group in self.settings]
        table = torch.tensor(rates, dtype=torch.float64).to(device, non_blocking=True)
        self.rates, self.betas = table[:, 0].clone(), table[:, 1:].T.contiguous()
        # β to the power of the coming step, carried along so that the graph needs no `pow`.
        self.powers = self.betas ** (self.steps + 1)

    def store(self) -> None:
        """Give the step counts back."""
        torch._foreach_copy_(self._step_counts, self.steps.unbind())

    def step(self, changes: list[tuple[int, Tensor, Tensor]]) -> None:
        """Update each `(parameter index, gradient, whether it moves)`."""
        sizes, corrections = computed_once(
            (self.rates / (1 - self.powers[0])).float(), (1 - self.powers[1]).rsqrt().float()
        )
        moved = [self.steps.new_zeros((), dtype=torch.bool)] * len(self.parameters)
        for index, gradient, moves in changes:
            group, parameter = self.settings[index], self.parameters[index]
            (beta1, beta2), decay, weights = group["betas"], group["weight_decay"], parameter
            if decay and group["decoupled_weight_decay"]:
                weights = weights * (1 - self.rates[index] * decay).float()
            elif decay:
                gradient = gradient + decay * weights
            mean = self.means[index] + (1 - beta1) * (gradient - self.means[index])
            square = beta2 * self.squares[index] + (1 - beta2) * gradient * gradient
            weights = weights - sizes[index] * mean / (square.sqrt() * corrections[index] + group["eps"])
            for tensor, new in (
                (parameter, weights),
                (self.means[index], mean),
                (self.squares[index], square),
            ):
                tensor.copy_(torch.where(moves, new, tensor))
            moved[index] = moves
        advanced = torch.stack(moved)
        self.steps.add_(advanced)
        self.powers.mul_(torch.where(advanced, self.betas, 1.0))
