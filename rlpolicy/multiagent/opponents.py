"""Players that do not learn: random, scripted, and a pool of another policy's past versions."""

import copy
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_leaves

from rlpolicy.arguments import count
from rlpolicy.distributions.masks import MASK_NAMES, find_mask
from rlpolicy.errors import ConfigError
from rlpolicy.policy.exploration import Random
from rlpolicy.policy.mapping import PolicyGroup, alike
from rlpolicy.policy.policy import Policy
from rlpolicy.policy.script import Script, ScriptActor, ScriptInput
from rlpolicy.policy.serving import Result
from rlpolicy.spaces.agents import AgentSpaces


class _Blank(nn.Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        self.width = width

    def forward(self, inputs: Any) -> Tensor:
        first = tree_leaves(inputs)[0]
        return torch.zeros(len(first), self.width, device=first.device)


class Opponent(Policy):
    """It has no weights, so a copy serves each group of agents with equal spaces."""

    has_critic = False

    def build(self) -> None:
        self.encoder, self.actor = _Blank(1), _Blank(self.distribution.input_size)

    def blank_copy(self) -> "Opponent":
        """The same player, with no spaces yet."""
        return type(self)()

    def groups_for(
        self, name: str, spaces: AgentSpaces, agents: Sequence[Any], mask_keys: Mapping[Any, str] | None = None
    ) -> list[PolicyGroup]:
        """A built copy for each group of these agents that are alike.

        `mask_keys` has the `mask_key` of other agents' policies. It serves for agents with the same action space too.
        """
        groups = [PolicyGroup(name, self.blank_copy(), members) for members in alike(spaces, agents)]
        for group in groups:
            actions = spaces.actions[group.agents[0]]
            known = (key for agent, key in (mask_keys or {}).items() if spaces.actions[agent] == actions)
            group.policy.mask_key = self.mask_key or next(known, None)
            group.policy.set_agents(spaces, group.agents, name or "the baseline")
        return groups


class RandomPlayer(Opponent):
    """Every legal action is equally likely, in evaluation too. An unbounded action is standard normal."""

    always_explores = True

    def build(self) -> None:
        super().build()
        if self.action_codec.bounded:
            self.exploration = Random()


class Scripted(Opponent):
    """Plays by a function of an agent's raw observation.

    Parameters named `info`, `action_mask` (or `mask`) and `agent` get those. A second one of any other name
    gets the info.

    Args:
        script: The function, and never its name, which a checkpoint could then choose. Null stands for
            one that a checkpoint could not hold.
    """

    def __init__(self, script: Callable[..., Any] | None = None) -> None:
        Policy.__init__(self)  # without super(), Lightning does not copy the function into the hyperparameters
        if not (script is None or callable(script)):
            raise ConfigError(f"A script must be a function, but it is {script!r}.")
        self.is_missing = script is None
        self.__dict__["scripted_by"] = script or _missing_script  # it may be a module, which must not be registered
        self._script = Script(script or _missing_script)

    def blank_copy(self) -> "Scripted":
        return Scripted(self.scripted_by)

    def new_actor(self, explore: bool, agents: Sequence[int] | None = None, **options: Any) -> ScriptActor:
        return ScriptActor(self, self._script)

    def compute_single_action(
        self,
        obs: Any,
        state: Any = None,
        prev_action: Any = None,
        prev_reward: Any = None,
        info: Mapping[str, Any] | None = None,
        *,
        agent: Any = None,
        **options: Any,
    ) -> Result:
        """The script's action, which must be in the action space."""
        info = info or {}
        spec = None if self.action_space is None else self.acting_spec
        mask = found[2] if (found := find_mask(MASK_NAMES, obs, info)) else None
        if spec is not None and any(spec.action_columns):
            mask = spec.masks.last(spec.masks.find(obs, info))
        return self._script.decide(ScriptInput(obs, info, mask, agent, agent), spec)[0], [], {}


def _missing_script(obs: Any) -> Any:
    raise ConfigError(
        "A checkpoint cannot hold a scripted policy's function. Give it again, as in policies={name: fn}."
    )


class PastVersions(nn.Module):
    """An opponent for self-play. For each iteration it is one of another policy's past versions, drawn evenly.

    Args:
        of: The name of that policy.
        size: How many versions to keep. The oldest gives way.
        every: The iterations between one version and the next.
    """

    taken: Tensor
    player: Policy

    def __init__(self, of: str, size: int = 10, every: int = 10) -> None:
        super().__init__()
        self.of, self.size, self.every = of, count("size", size, 1, 1000), count("every", every)
        self.versions = nn.ModuleList()
        self.register_buffer("taken", torch.zeros((), dtype=torch.int64))

    def bind(self, source: Policy) -> None:
        """Make room for the versions of a policy that has its networks."""
        if not self.versions:
            self.player = copy.deepcopy(source).requires_grad_(False)
            self.versions.extend(copy.deepcopy(self.player) for _ in range(self.size))

    def begin_iteration(self, source: Policy, iteration: int) -> None:
        """Keep the policy as it is now, if that is due, and draw this iteration's opponent."""
        if iteration % self.every == 0 or not self.taken:
            self.versions[int(self.taken) % self.size].load_state_dict(source.state_dict())
            self.taken += 1
        drawn = int(torch.randint(min(int(self.taken), self.size), ()))
        self.player.load_state_dict(self.versions[drawn].state_dict())
        self.player.counters = replace(source.counters)
        self.player.move_exploration()
