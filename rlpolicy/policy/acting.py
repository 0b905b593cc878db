"""The acting half of a policy: spaces, networks, and observations in, actions out."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import gymnasium as gym
import numpy as np
import torch
from lightning.pytorch import LightningModule
from torch import Tensor, nn

from rlpolicy.distributions.base import Distribution
from rlpolicy.errors import ConfigError, EnvError, NonFiniteError
from rlpolicy.networks.mirror import Function, fingerprint, is_altered, mirror
from rlpolicy.networks.normalizers import RewardScale
from rlpolicy.spaces import Codec, codec_for


class ActingModule(LightningModule):
    """A module that acts. An algorithm's `build` sets the four attributes below.

    Attributes:
        encoder: Stored observations to features.
        actor: Features to the inputs of `distribution`.
        critic: Features to `[row, 1]` values in units of `reward_scale`, or `None`.
        distribution: The class of the action distribution.
    """

    encoder: nn.Module
    actor: nn.Module
    critic: nn.Module | None
    distribution: type[Distribution]
    observation_codec: Codec
    action_codec: Codec

    def __init__(self) -> None:
        super().__init__()
        self.observation_space: gym.Space[Any] | None = None
        self.action_space: gym.Space[Any] | None = None
        self.critic = None
        self.reward_scale = RewardScale()
        self._mirrors: tuple[list[Any], Function | None, Function | None] = ([], None, None)

    def __getstate__(self) -> dict[str, Any]:
        return super().__getstate__() | {"_mirrors": ([], None, None)}

    def build(self) -> None:
        """Create the networks, once `observation_codec` and `action_codec` are known."""
        raise NotImplementedError(f"{type(self).__name__} must define build().")

    def set_spaces(
        self, observation_space: gym.Space[Any], action_space: gym.Space[Any], source: str = "the environment"
    ) -> None:
        """Build the policy for these spaces, or, if it is built, refuse any that differ from its own."""
        given = codec_for(observation_space, "observation_space"), codec_for(action_space, "action_space")
        if self.observation_space is None:
            if early := [name for name in ("encoder", "actor", "critic") if getattr(self, name, None) is not None]:
                raise ConfigError(
                    f"{type(self).__name__} sets self.{early[0]} before the spaces are known, and build() would "
                    "replace it. Set it in build(), after super().build()."
                )
            self.observation_codec, self.action_codec = given
            self.build()
            self.observation_space, self.action_space = observation_space, action_space
        for name, own, other in zip(
            ("observation", "action"), (self.observation_codec, self.action_codec), given, strict=True
        ):
            if not own.fits(other, bounds=name == "action"):
                raise ConfigError(
                    f"The policy's {name} space is {own.space}, but that of {source} is {other.space}. "
                    "Use the environment, env_kwargs and wrappers that the policy was trained with."
                )

    def require_spaces(self) -> None:
        """Refuse to go on with a policy that has no networks yet."""
        if self.observation_space is None:
            raise ConfigError(
                f"This {type(self).__name__} has no networks yet, because it knows no spaces. Fit it, load it "
                "from a checkpoint, or pass observation_space and action_space."
            )

    def forward(self, obs: Tensor) -> Tensor:
        """The distribution's inputs for a batch of stored observations."""
        return self.actor(self.encoder(obs))

    def value(self, obs: Tensor) -> Tensor:
        """The critic's `[row]` values for a batch of stored observations, in the reward's own units."""
        return self._value_of(self.encoder(obs))

    def forward_with_value(self, obs: Tensor) -> tuple[Tensor, Tensor]:
        """`forward` and `value` together, in one pass through the encoder unless one is overridden."""
        if not self._is_plain():
            return self(obs), self.value(obs)
        features = self.encoder(obs)
        return self.actor(features), self._value_of(features)

    def _value_of(self, features: Tensor) -> Tensor:
        if self.critic is None:
            raise ConfigError(f"{type(self).__name__} has no critic.")
        return self.reward_scale(self.critic(features)).squeeze(-1)

    def _is_plain(self) -> bool:
        cls = type(self)
        return cls.forward is ActingModule.forward and cls.value is ActingModule.value and not is_altered(self)

    @contextmanager
    def acting(self) -> Iterator[None]:
        """Evaluation mode without gradients; afterwards each module has the mode that it had."""
        training = [module for module in self.modules() if module.training]
        for module in training:
            module.__dict__["training"] = False  # Module.__setattr__ is slow enough to show in a rollout
        try:
            with torch.no_grad():
                yield
        finally:
            for module in training:
                module.__dict__["training"] = True

    def numpy_networks(self) -> tuple[Function, Function]:
        """`forward` and `value` as functions of numpy arrays, good until the weights next change."""
        self.require_spaces()
        marks = fingerprint(self)
        if marks != self._mirrors[0] or self.device.type != "cpu":
            actor = critic = None
            if self._is_plain():
                actor = mirror(self.encoder, self.actor)
                if self.critic is not None:
                    critic = mirror(self.encoder, self.critic, self.reward_scale)
            self._mirrors = (marks, actor, critic and (lambda obs: critic(obs)[:, 0]))
        return self._mirrors[1] or self._through_torch(self), self._mirrors[2] or self._through_torch(self.value)

    def _through_torch(self, network: Any) -> Function:
        def run(obs: np.ndarray) -> np.ndarray:
            inputs = torch.from_numpy(obs).to(self.device)
            with self.acting():
                outputs = network(inputs.to(self.dtype) if inputs.is_floating_point() else inputs)
            return outputs.float().cpu().numpy()

        return run

    def compute_actions(
        self, obs_batch: Any, *, explore: bool = True
    ) -> tuple[np.ndarray, list[np.ndarray], dict[str, np.ndarray]]:
        """`compute_single_action` for a sequence of raw observations; each result has a leading axis."""
        return self._act(obs_batch, explore, len(obs_batch))

    def compute_single_action(self, obs: Any, *, explore: bool = True) -> tuple[Any, list[np.ndarray], dict[str, Any]]:
        """Act on one raw observation.

        Args:
            obs: What the environment returned. The policy applies its own normaliser.
            explore: Sample from the distribution, with torch's global generator; else take its mode.

        Returns:
            `(action, state, extras)`. The action is a member of the action space, and the state is empty.
            `extras` has `action_logp`, `action_prob`, `action_dist_inputs` and, with a critic, `vf_preds`.
        """
        actions, state, extras = self._act(obs, explore)
        action = actions[0] if self.action_codec.kind == "category" else actions[0, ...]  # an array, even if 0-d
        return action, state, {name: column[0] for name, column in extras.items()}

    def _act(self, raw: Any, explore: bool, *rows: int) -> tuple[np.ndarray, list[Any], dict[str, np.ndarray]]:
        actor, critic = self.numpy_networks()
        try:
            obs = self.observation_codec.encode(raw, *rows)
        except (EnvError, NonFiniteError) as error:
            raise type(error)(f"Cannot act: {error}.") from None
        inputs, kind = actor(obs), self.distribution
        actions, logp = kind.act(inputs, kind.noise((len(obs), self.action_codec.size), None) if explore else None)
        extras = {"action_logp": logp, "action_prob": np.exp(logp), "action_dist_inputs": inputs}
        if self.critic is not None:
            extras["vf_preds"] = critic(obs)
        return self.action_codec.decode(actions), [], extras
