"""Players that do not learn: random, scripted, and a pool of another policy's past versions."""

import copy
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_leaves

from rlpolicy.arguments import choice, count
from rlpolicy.distributions.masks import MASK_NAMES, find_mask
from rlpolicy.errors import CheckpointError, ConfigError
from rlpolicy.policy.exploration import Random
from rlpolicy.policy.mapping import PolicyGroup, alike
from rlpolicy.policy.policy import Policy
from rlpolicy.policy.pool import Versions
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
    """An opponent for self-play. For each episode it is one of another policy's past versions.

    Args:
        of: The name of that policy.
        size: How many versions to keep. A new one replaces the oldest.
        every: The iterations between one version and the next.
        sampling: uniform draws them evenly. pfsp (prioritised fictitious self-play) weights each by the square of
            the share of games that the learners fail to win against it.

    Attributes:
        taken: How many versions there have been. Number `n` is in `versions[n % size]`, until it is replaced.
        player: The version that was replaced last, which finishes its episodes. All versions explore as it does.
        points, games: By place in `versions`, the learners' `game_points` and games. Both halve with each new version.
    """

    taken: Tensor
    player: Policy

    def __init__(self, of: str, size: int = 10, every: int = 10, sampling: str = "uniform") -> None:
        super().__init__()
        self.of, self.size, self.every = of, count("size", size, 1, 1000), count("every", every)
        self.sampling = choice("sampling", sampling, ("uniform", "pfsp"))
        self.versions: Any = nn.ModuleList()
        self.register_buffer("taken", torch.zeros((), dtype=torch.int64))
        self.points, self.games = np.zeros((2, self.size))

    def bind(self, source: Policy) -> None:
        """Make room for the versions of a policy that has its networks."""
        if not self.versions:
            self.player = copy.deepcopy(source).requires_grad_(False)
            self.versions.extend(copy.deepcopy(self.player) for _ in range(self.size))

    def numbers(self) -> range:
        """Those of the versions that can be drawn. Until one is taken, number 0 is the policy as it was bound."""
        taken = max(int(self.taken), 1)
        return range(max(taken - self.size, 0), taken)

    @property
    def newest(self) -> Policy:
        """The latest version."""
        return self.versions[self.numbers()[-1] % self.size]

    def present_versions(self) -> Versions:
        """The versions and their odds. Two imagined draws make a new version's win rate a half."""
        numbers = self.numbers()
        places = [number % self.size for number in numbers]
        win_rates = (self.points[places] + 1) / (self.games[places] + 2)
        weights = (1 - win_rates) ** 2 if self.sampling == "pfsp" else np.ones(len(places))
        return Versions(numbers.start, weights, [self.player, *(self.versions[place] for place in places)])

    def begin_iteration(self, source: Policy, iteration: int) -> None:
        """Keep the policy as it is now, if that is due and it has changed. Replay's warm-up changes no weight."""
        is_due = iteration % self.every == 0
        if not self.taken or (is_due and not all(map(torch.equal, source.parameters(), self.newest.parameters()))):
            place = int(self.taken) % self.size
            self.player.load_state_dict((self.versions[place] if self.taken >= self.size else source).state_dict())
            self.versions[place].load_state_dict(source.state_dict())
            self.taken += 1
            # Old results fade, so that a version which was always beaten is tried again.
            self.points, self.games = self.points / 2, self.games / 2
            self.points[place] = self.games[place] = 0
        for policy in (self.player, *self.versions):
            policy.counters = replace(source.counters)
            policy.move_exploration()

    def count_games(self, games: Iterable[tuple[int, float]]) -> None:
        """Take in the version's number and the learners' points, of each episode that has ended."""
        numbers = self.numbers()
        for number, points in games:
            if number in numbers:
                self.points[number % self.size] += points
                self.games[number % self.size] += 1

    def results(self) -> list[list[float]]:
        """`points` and `games`, for a checkpoint."""
        return [self.points.tolist(), self.games.tolist()]

    def load_results(self, results: Any) -> None:
        """The inverse of `results`."""
        try:
            points, games = np.array(results, float).reshape(2, self.size)
            is_sound = np.isfinite(games).all() and ((points >= 0) & (points <= games)).all()
        except (TypeError, ValueError):
            is_sound = False
        if not is_sound:
            raise CheckpointError(f"The checkpoint's results against past versions are not those of {self.size:,}.")
        self.points, self.games = points, games
