"""From an agent to the name of its policy."""

import inspect
from collections.abc import Callable, Collection, Mapping, Sequence
from contextlib import suppress
from fnmatch import fnmatchcase
from typing import Any

from rlpolicy.arguments import required_arguments
from rlpolicy.errors import ConfigError, did_you_mean
from rlpolicy.policy.mapping import EpisodeNumber
from rlpolicy.spaces.agents import listed

Lineup = Mapping[Any, str] | Callable[..., str]

TRIAL_EPISODES = 32
"""A function that takes the episode is asked about so many before training, to find whom each policy plays."""

_NOT_SAVED = "a function of the episode"  # what a checkpoint holds of one whose answers have varied


class AgentMapping:
    """One line-up or several. `MultiAgent` describes the forms.

    Attributes:
        is_per_episode: Whether it is a function that takes the episode.
    """

    def __init__(self, mapping: Lineup | Sequence[Lineup] | None, names: Collection[str]) -> None:
        self.names, self._answers = names, dict[int, dict[str, str]]()
        self.lineups: list[Any] = list(mapping) if isinstance(mapping, list | tuple) and mapping else [mapping]
        self.is_per_episode = any(callable(lineup) and _arguments(lineup) > 1 for lineup in self.lineups)
        self._trials: dict[Any, list[str]] = {}
        self._has_varied = mapping == _NOT_SAVED
        if self.is_per_episode:
            if len(self.lineups) > 1:
                raise ConfigError("A mapping function that takes the episode cannot be one of a list. Give it alone.")
            self._padding = [None] * (_arguments(self.lineups[0]) - 2)  # RLlib's used to take a worker too
        for index, lineup in enumerate(self.lineups):
            if isinstance(lineup, Mapping):
                self.lineups[index] = {str(key): self._known(name, key) for key, name in lineup.items()}
            elif not (lineup is None or callable(lineup) or self._has_varied):
                raise ConfigError(
                    f"mapping must be like {{'adversary_*': hunter}}, or from Python a function, but it is {lineup!r}."
                )

    def _known(self, name: Any, agent: Any) -> str:
        if str(name) not in self.names:
            raise ConfigError(
                f"mapping gives {agent} the policy {name!r}, which is not one of: {listed(self.names)}."
                f"{did_you_mean(name, self.names)}"
            )
        return str(name)

    def _find(self, index: int, agent: Any) -> str | None:
        lineup, text = self.lineups[index], str(agent)
        if lineup is None:
            fitting = [name for name in self.names if len(self.names) == 1 or f"{text}_".startswith(f"{name}_")]
            return max(fitting, key=len, default=None)
        if isinstance(lineup, dict):
            return lineup.get(text) or next((name for key, name in lineup.items() if fnmatchcase(text, key)), None)
        answers = self._answers.setdefault(index, {})
        if text not in answers:
            try:
                name = lineup(agent)
            except LookupError:
                name = None
            if name is None:
                return None
            answers[text] = self._known(name, agent)
        return answers[text]

    def _required(self, name: str | None, agent: Any) -> str:
        if name is None:
            raise ConfigError(
                f"The agent {agent!r} has no policy. In mapping, give it (or a pattern such as '*') one of: "
                f"{listed(self.names)}."
            )
        return name

    def name_in(self, agent: Any, episode: EpisodeNumber) -> str:
        """The answer of the function that takes the episode."""
        answer = self.lineups[0](agent, episode, *self._padding)
        name = self._known(self._required(answer, agent), agent)
        self._has_varied |= self._answers.setdefault(0, {}).setdefault(str(agent), name) != name
        return name

    def names_of(self, agent: Any) -> list[str]:
        """The agent's policy in each line-up, or in each of the trial episodes."""
        if isinstance(self.lineups[0], str):
            raise ConfigError(
                "A checkpoint cannot hold a mapping function whose answers vary by episode. Give a mapping again: "
                "to rp.load as mapping=, or as --model.mapping. Or take one of the policies, with --policy."
            )
        if not self.is_per_episode:
            return [self._required(self._find(index, agent), agent) for index in range(len(self.lineups))]
        if agent not in self._trials:
            self._trials[agent] = [self.name_in(agent, EpisodeNumber(number)) for number in range(TRIAL_EPISODES)]
        return self._trials[agent]

    def resolve(self, agents: Sequence[Any]) -> list[dict[Any, str]]:
        """Each line-up for these agents. A key that fits none of them is taken for a slip."""
        texts = [str(agent) for agent in agents]
        table = {agent: self.names_of(agent) for agent in agents}
        for key in (key for lineup in self.lineups if isinstance(lineup, dict) for key in lineup):
            if key not in texts and not any(fnmatchcase(text, key) for text in texts):
                raise ConfigError(
                    f"In mapping, {key!r} fits no agent.{did_you_mean(key, texts)} The agents are: {listed(texts)}."
                )
        return [{agent: names[index] for agent, names in table.items()} for index in range(len(table[agents[0]]))]

    def as_plain(self) -> Any:
        """The mapping as data that a checkpoint can hold. A function becomes the answers that it has given."""
        if self._has_varied:
            return _NOT_SAVED
        plain = [dict(self._answers.get(i, {})) if callable(one) else one for i, one in enumerate(self.lineups)]
        return plain[0] if len(plain) == 1 else plain


def _arguments(function: Callable[..., Any]) -> int:
    """How many a mapping function takes: those without a default, and `episode` even if it has one."""
    with suppress(TypeError, ValueError):
        if list(inspect.signature(function).parameters)[1:2] == ["episode"]:
            return max(required_arguments(function), 2)
    return required_arguments(function)
