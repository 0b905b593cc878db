"""From an agent to the name of its policy."""

from collections.abc import Callable, Collection, Mapping, Sequence
from fnmatch import fnmatchcase
from typing import Any

from rlpolicy.arguments import required_arguments
from rlpolicy.errors import ConfigError, did_you_mean
from rlpolicy.spaces.agents import listed

Lineup = Mapping[Any, str] | Callable[[Any], str]


class AgentMapping:
    """One line-up or several. `MultiAgent` describes the forms."""

    def __init__(self, mapping: Lineup | Sequence[Lineup] | None, names: Collection[str]) -> None:
        self.names, self._answers = names, dict[int, dict[str, str]]()
        self.lineups: list[Any] = list(mapping) if isinstance(mapping, list | tuple) and mapping else [mapping]
        for index, lineup in enumerate(self.lineups):
            if isinstance(lineup, Mapping):
                self.lineups[index] = {str(key): self._known(name, key) for key, name in lineup.items()}
            elif lineup is not None and not callable(lineup):
                raise ConfigError(
                    f"mapping must be like {{'adversary_*': hunter}}, or from Python a function, but it is {lineup!r}."
                )
            elif lineup is not None and required_arguments(lineup) > 1:
                raise ConfigError(
                    "A mapping function takes the agent alone. To change the policies from one episode to the "
                    "next, give a list of mappings."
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

    def names_of(self, agent: Any) -> list[str]:
        """The agent's policy in each line-up."""
        found = [self._find(index, agent) for index in range(len(self.lineups))]
        if None in found:
            raise ConfigError(
                f"The agent {agent!r} has no policy. In mapping, give it (or a pattern such as '*') one of: "
                f"{listed(self.names)}."
            )
        return [str(name) for name in found]

    def resolve(self, agents: Sequence[Any]) -> list[dict[Any, str]]:
        """Each line-up for these agents. A key that fits none of them is taken for a slip."""
        texts = [str(agent) for agent in agents]
        table = {agent: self.names_of(agent) for agent in agents}
        for key in (key for lineup in self.lineups if isinstance(lineup, dict) for key in lineup):
            if key not in texts and not any(fnmatchcase(text, key) for text in texts):
                raise ConfigError(
                    f"In mapping, {key!r} fits no agent.{did_you_mean(key, texts)} The agents are: {listed(texts)}."
                )
        return [{agent: names[index] for agent, names in table.items()} for index in range(len(self.lineups))]

    def as_plain(self) -> Any:
        """The mapping as data that a checkpoint can hold. A function becomes the answers that it has given."""
        plain = [dict(self._answers.get(i, {})) if callable(one) else one for i, one in enumerate(self.lineups)]
        return plain[0] if len(plain) == 1 else plain
