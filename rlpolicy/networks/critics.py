"""Networks that value states and actions, and their target copies."""

import copy
from collections.abc import Sequence
from typing import Any, TypeVar

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_map

from rlpolicy.networks.encoders import Encoder
from rlpolicy.networks.layers import LayerStyle, value_layers

Module = TypeVar("Module", bound=nn.Module)


class DuelingHead(nn.Module):
    """`Q = V + A − mean(A)`, from two streams (Wang et al., 2016)."""

    def __init__(self, in_features: int, sizes: Sequence[int], style: LayerStyle, actions: int) -> None:
        super().__init__()
        self.value, self.advantage = (value_layers(in_features, sizes, style, n) for n in (1, actions))

    def forward(self, features: Tensor) -> Tensor:
        advantages = self.advantage(features)
        return advantages + (self.value(features) - advantages.mean(-1, keepdim=True))


class QuantileHead(nn.Module):
    """An MLP that gives `count` quantiles of each action's return. Calling it gives their means, the Q-values."""

    def __init__(self, in_features: int, sizes: Sequence[int], style: LayerStyle, actions: int, count: int) -> None:
        super().__init__()
        self.layers, self.count = value_layers(in_features, sizes, style, actions * count), count

    def quantiles(self, features: Tensor) -> Tensor:
        """`[..., action, quantile]`."""
        return self.layers(features).unflatten(-1, (-1, self.count))

    def forward(self, features: Tensor) -> Tensor:
        return self.quantiles(features).mean(-1)


class TwinCritic(nn.Module):
    """Two values of an action. They share an encoder, which is not the actor's. Several `outputs` add a last axis."""

    def __init__(
        self, encoder: nn.Module, in_features: int, sizes: Sequence[int], style: LayerStyle, outputs: int = 1
    ) -> None:
        super().__init__()
        self.encoder = encoder
        self.heads = nn.ModuleList(value_layers(in_features, sizes, style, outputs) for _ in range(2))

    def forward(self, features: Tensor, actions: Tensor) -> list[Tensor]:
        """Both values, from the `encoder`'s features."""
        inputs = torch.cat([features, actions], -1)
        return [head(inputs).squeeze(-1) for head in self.heads]

    def frozen(self, features: Tensor, actions: Tensor, index: int) -> Tensor:
        """One of the values, with a gradient for the actions alone: an actor's loss must not train the critic."""
        x = torch.cat([features.detach(), actions], -1)
        for layer in self.heads[index].children():
            if isinstance(layer, nn.Linear):
                x = nn.functional.linear(x, layer.weight.detach(), layer.bias.detach())
            elif isinstance(layer, nn.LayerNorm):
                weight, bias = layer.weight.detach(), layer.bias.detach()
                x = nn.functional.layer_norm(x, layer.normalized_shape, weight, bias, layer.eps)
            else:
                x = layer(x)
        return x.squeeze(-1)


class CentralCritic(nn.Module):
    """An MLP over the global state, one agent's observation, and `extra_features` more. It has no memory."""

    def __init__(
        self,
        state_encoder: Encoder,
        observation_encoder: Encoder,
        extra_features: int,
        sizes: Sequence[int],
        outputs: int,
        style: LayerStyle,
    ) -> None:
        super().__init__()
        self.state_encoder, self.observation_encoder = state_encoder, observation_encoder
        width = self.state_encoder.out_features + self.observation_encoder.out_features + extra_features
        self.layers = value_layers(width, sizes, style, outputs)

    def observe(self, state: Any, obs: Any, valid: Tensor) -> None:
        """Show a rollout to the normalisers."""
        self.state_encoder.observe(state, valid)
        self.observation_encoder.observe(obs, valid)

    def forward(self, state: Any, obs: Any, extra: Tensor) -> Tensor:
        """`[..., outputs]`, where the leading axes are those of `extra`."""
        leading = extra.shape[:-1]
        if len(leading) > 1:
            state, obs = tree_map(lambda leaf: leaf.flatten(0, len(leading) - 1), (state, obs))
        parts = [self.state_encoder(state), self.observation_encoder(obs), extra.flatten(0, -2)]
        return self.layers(torch.cat(parts, -1)).unflatten(0, leading)


def target_of(module: Module) -> Module:
    """A copy that no gradient reaches, and that its policy keeps in evaluation mode."""
    target = copy.deepcopy(module).requires_grad_(False).eval()
    target.__dict__["_is_target"] = True
    return target


def polyak_update(target: nn.Module, source: nn.Module, tau: float = 1.0, when: Tensor | None = None) -> None:
    """Move the target's weights a share `tau` of the way to the source's, and copy its buffers; only `when`."""
    weights = zip(target.parameters(), source.parameters(), strict=True)
    pairs = [(old, new if tau == 1 else old + tau * (new - old)) for old, new in weights]
    for old, new in [*pairs, *zip(target.buffers(), source.buffers(), strict=True)]:
        old.copy_(new if when is None else torch.where(when, new, old))
