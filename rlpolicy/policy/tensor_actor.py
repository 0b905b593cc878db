"""Choosing actions in torch alone, on the policy's device and without waiting for it."""

import math
from collections.abc import Callable, Mapping, Sequence
from typing import TYPE_CHECKING, Any

import torch
from torch import Generator, Tensor
from torch.utils._pytree import tree_leaves, tree_map

from rlpolicy.batch import MASK, Batch
from rlpolicy.distributions.categorical import floored, masked
from rlpolicy.distributions.draws import LOG_ROOT_TWO_PI
from rlpolicy.distributions.gaussian import DiagGaussian
from rlpolicy.errors import ConfigError
from rlpolicy.policy import exploration as kinds
from rlpolicy.policy.pool import VersionPool, Versions
from rlpolicy.spaces.tensors import TensorCodec

if TYPE_CHECKING:
    from rlpolicy.policy.policy import Policy

State = dict[str, Tensor]
"""What an exploration remembers, with a row for each environment."""


class TensorActor:
    """The `Actor` of a tensor simulator. Call it in evaluation mode and without gradients.

    Args:
        explore: Draw actions from the policy's exploration; else take the likeliest ones.
        agents: Whose each row is, for a policy that tells the agents of a team apart.

    Attributes:
        spec: The policy's spaces and options.
        observations, actions: They convert between the simulator's values and the policy's.
        script: The `ScriptActor` whose answers replace those of `act`, if the policy is a function.
        pool: If it plays past versions, these take the place of the policy's own network.
    """

    follows_weights = False  # it does, but it needs `policy.acting()`

    def __init__(self, policy: "Policy", explore: bool, agents: Sequence[int] | None = None) -> None:
        self._policy, self.always_explores = policy, policy.always_explores
        self.explore = explore or policy.always_explores
        spec = self.spec = policy.acting_spec
        if spec.action_tree or spec.limited_by == "tree":
            raise ConfigError("Action trees do not work with a tensor simulator. Give a flat mask.")
        self.observations = TensorCodec(spec.observation_codec, spec.device)
        self.actions = TensorCodec(spec.action_codec, spec.device)
        self._agent_ids = None if agents is None else torch.tensor(agents, device=spec.device)
        self._memory: dict[str, Any] = {}  # of the unfinished episodes: `state`, `prev_rewards` and `starts`
        self._noise: State = {}
        self.script: Any = None if policy.scripted_by is None else policy.new_actor(False)
        self.pool: VersionPool | None = None
        self.sync()

    def play_versions(self, versions: Callable[[], Versions]) -> None:
        """As `Actor.play_versions`. Choosing each row's version waits for the device."""
        self.pool = VersionPool(versions, lambda version: TensorActor(version, self.explore).run_network)

    def run_network(self, inputs: dict[str, Any]) -> tuple[Tensor, Tensor | None]:
        """As `Actor.run_network`; or if the policy samples by itself, as `SamplerActor.run_network`."""
        if self.spec.samples_by_itself:
            return self._policy.sample_actions(Batch(inputs), self.explore)
        return self._model.step(inputs, self._head)

    def sync(self) -> None:
        """Take up the policy's current networks and exploration."""
        policy = self._policy
        self._model, self._exploration = policy.as_model(), policy.acting_exploration()
        if policy.preprocessor.is_centred:
            raise ConfigError("The policy needs float64 observations, but those of a tensor simulator are float32.")
        if self.explore and type(self._exploration) not in _BEHAVIOURS:
            raise ConfigError(
                f"The exploration {type(self._exploration).__name__} is numpy code, so it cannot act in a tensor "
                f"simulator. Choose one of: {', '.join(kinds.EXPLORATIONS)}."
            )
        self._head = None
        if self.explore and (head := self._exploration.actor(self._model.actor)) is not self._model.actor:
            self._head = head
        if self.pool is not None:
            self.pool.sync()

    def act(self, obs: Any, mask: Tensor | None, generator: Generator | None) -> tuple[Any, dict[str, Any]]:
        """Choose an action for each row of stored observations.

        Returns:
            The actions as the simulator takes them, and the step's columns.
        """
        spec, history, memory = self.spec, self.spec.history, self._memory
        step: dict[str, Any] = {"obs": obs}
        if not history.is_empty:
            if not memory:
                starts = torch.ones(len(tree_leaves(obs)[0]), dtype=torch.bool, device=spec.device)
                memory.update(state=history.initial(obs), prev_rewards=(~starts).float(), starts=starts)
            step = history.recall(obs, memory["state"], memory["prev_rewards"], self._agent_ids)
        inputs = step
        if spec.dtype != torch.float32:
            inputs = tree_map(lambda x: x.to(spec.dtype) if x.is_floating_point() else x, step)
        network, state_out = self.pool or self.run_network, None
        if spec.samples_by_itself:
            actions, logp = network(inputs | ({} if mask is None else {MASK: mask}))
        else:
            outputs, state_out = network(inputs)
            outputs = outputs.float()
            if mask is not None:
                outputs = torch.cat([masked(outputs[:, : mask.shape[1]], mask), outputs[:, mask.shape[1] :]], 1)
            step["action_dist_inputs"] = outputs
            actions, logp = self._draw(outputs, generator)
        step["actions"] = actions
        if logp is not None:
            step["action_logp"] = logp
        if mask is not None:
            step[MASK] = mask
        sent = self.actions.decode(actions)
        if state_out is not None:
            step["new_state_in"], step["resets"] = state_out.float(), memory["starts"]
        if history.action_columns:
            step["new_prev_actions"] = self.actions.encode(sent)
        if memory:
            memory["state"] = history.remember(step, step.get("new_state_in"), step.get("new_prev_actions"))
        return sent, step

    def _draw(self, outputs: Tensor, generator: Generator | None) -> tuple[Tensor, Tensor | None]:
        """Actions for the network's masked outputs and, if it explores, their true log-probabilities."""
        family: Any = self.spec.distribution
        if not self.explore:
            return family.greedy(outputs), None
        exploration, means = self._exploration, family.means
        if family.squashes and exploration.in_action_units:
            outputs, family = torch.cat([family.greedy(outputs), outputs[:, means:]], 1), DiagGaussian(means)
        inputs = _BEHAVIOURS[type(exploration)](exploration, outputs, self._noise)
        actions, logp = _sample(family, inputs, generator)
        if type(exploration) is kinds.OrnsteinUhlenbeck:
            self._noise["x"] = actions - outputs[:, :means]
        elif type(exploration) is kinds.EpsilonGreedy and exploration.repeat.value:
            choices = torch.arange(outputs.shape[1], device=outputs.device)
            may_hold = (choices != outputs.argmax(1, keepdim=True)) | self._noise.get("held", False)
            self._noise["held"] = may_hold & (choices == actions.unsqueeze(1))
        elif type(exploration) is kinds.Random and means:
            return self._made_uniform(actions, logp)
        return actions, logp

    def _made_uniform(self, actions: Tensor, logp: Tensor) -> tuple[Tensor, Tensor]:
        """Turn the standard normal numbers among the actions into uniform ones."""
        is_number, levels = self.actions.is_number, self.actions.levels
        shares = torch.special.ndtr(actions)
        whole = torch.minimum((shares * levels).floor(), levels - 1) / (levels - 1).clamp(min=1)
        uniform = 2 * torch.where(levels > 0, whole, shares) - 1
        change = 0.5 * actions**2 + LOG_ROOT_TWO_PI - torch.where(levels > 0, levels, 2).log()
        return torch.where(is_number, uniform, actions), logp + (change * is_number).sum(1)

    def score(self, step: dict[str, Any]) -> None:
        """As `Actor.score`, but `act` has added `action_logp` already."""

    @property
    def remembers(self) -> bool:
        """Whether it has any state, and so needs `observe`."""
        return bool(self._memory or self._noise)

    def observe(self, rewards: Tensor, restarted: Tensor) -> None:
        """Take the step's rewards. The rows that are marked as `restarted` begin a new episode at the next step."""

        def cleared(tensor: Tensor) -> Tensor:
            return tensor.masked_fill(restarted.view(-1, *[1] * (tensor.dim() - 1)), 0)

        self._noise = tree_map(cleared, self._noise)
        if self._memory:
            state = tree_map(cleared, self._memory["state"])
            self._memory = {"state": state, "prev_rewards": cleared(rewards), "starts": restarted}

    def state_dict(self) -> dict[str, Any]:
        """What it remembers of the unfinished episodes."""
        own = {"memory": self._memory, "noise": self._noise}
        return own if self.pool is None else own | {"versions": dict(self.pool.drawn)}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Go on with those episodes; with an empty `state`, begin new ones."""
        own = state.get("memory", {}), state.get("noise", {})
        self._memory, self._noise = tree_map(lambda tensor: tensor.to(self.spec.device), own)
        if self.pool is not None:
            self.pool.drawn = dict(state.get("versions", {}))


def _sample(family: Any, inputs: Tensor, generator: Generator | None) -> tuple[Tensor, Tensor]:
    """A sample is the likeliest action once noise is added: Gumbel noise to the logits, and normal to the means."""
    rows, logits, means, distribution = len(inputs), family.logits, family.means, family(inputs)
    noisy = []
    if logits:
        uniform = torch.rand(rows, logits, generator=generator, device=inputs.device, dtype=torch.float32)
        noisy.append(inputs[:, :logits] - uniform.clamp_(min=1e-30).log_().neg_().log_())
    if means:
        normal = torch.randn(rows, means, generator=generator, device=inputs.device, dtype=torch.float32)
        if family.squashes:
            return distribution.sample(normal)
        noisy.append(torch.addcmul(inputs[:, logits : logits + means], inputs[:, logits + means :].exp(), normal))
    actions = family.greedy(noisy[0] if len(noisy) == 1 else torch.cat(noisy, 1))
    return actions, distribution.logp(actions)


def _epsilon_greedy(exploration: Any, values: Tensor, state: State) -> Tensor:
    legal, epsilon = values > -math.inf, exploration.epsilon.value
    if exploration.per_env:
        epsilon = epsilon ** torch.linspace(1, 8, len(values), device=values.device).unsqueeze(1)
    is_best = torch.arange(values.shape[1], device=values.device) == values.argmax(1, keepdim=True)
    probabilities = legal * epsilon / legal.sum(1, keepdim=True) + is_best * (1 - epsilon)
    if exploration.repeat.value and "held" in state:
        again = exploration.repeat.value * (state["held"] & legal)
        probabilities = again + (1 - again.sum(1, keepdim=True)) * probabilities
    return probabilities.log()


def _gaussian_noise(exploration: Any, inputs: Tensor, state: State) -> Tensor:
    mean = inputs.chunk(2, 1)[0]
    if "x" in state:
        mean = mean + (1 - exploration.theta) * state["x"]
    return torch.cat([mean, torch.full_like(mean, math.log(exploration.std.value))], 1)


# `Exploration.behaviour` in torch. A subclass may have changed that method, so only these very classes are served.
_BEHAVIOURS: dict[type, Callable[[Any, Tensor, State], Tensor]] = {
    kinds.Exploration: lambda _, inputs, state: inputs,
    kinds.ParameterNoise: lambda _, inputs, state: inputs,
    kinds.Random: lambda _, inputs, state: inputs.masked_fill(inputs > -math.inf, 0),
    kinds.EpsilonGreedy: _epsilon_greedy,
    kinds.EpsilonFloor: lambda own, logits, state: floored(logits, logits > -math.inf, own.epsilon.value),
    kinds.SoftQ: lambda own, inputs, state: inputs / own.temperature.value,
    kinds.GaussianNoise: _gaussian_noise,
    kinds.OrnsteinUhlenbeck: _gaussian_noise,
}
