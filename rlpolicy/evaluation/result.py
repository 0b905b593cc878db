"""What an evaluation found, and its table."""

import csv
import json
import re
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import asdict, dataclass, field, replace
from typing import Any

import numpy as np

from rlpolicy.checkpoints.outputs import TABLE, output_file
from rlpolicy.credentials import hidden
from rlpolicy.envs.episode_metrics import SUCCESS_RATE
from rlpolicy.errors import ConfigError, printable
from rlpolicy.evaluation.games import Game, GameRates
from rlpolicy.evaluation.scenarios import Scenario
from rlpolicy.functional.games import game_points
from rlpolicy.storage import PathOrUrl, as_path

_NOT_READ_AS_TEXT = re.compile(r"['\d.\[{]|(true|false|null|none|nan|inf)$", re.IGNORECASE)


@dataclass(frozen=True)
class PlayedEpisode:
    """One episode of an evaluation.

    Attributes:
        total: Its return.
        capped: Whether it was cut off at `max_episode_steps`.
        metrics: The values of the `episode_metrics` that it gave.
        checksum: That of its observations, to recognise repeats by. With a random player, each episode has its own.
        agents: With several agents, the return of each.
        policies: For each named policy, the mean of its agents' returns.
        lineup: Which of the line-ups played, as when a policy takes each place in turn.
        own_agents: Those of the policies that learn, or of the policy that faces an opponent. `None` means all.
    """

    scenario: Scenario
    total: float
    length: int
    capped: bool
    metrics: dict[str, float]
    checksum: int
    agents: dict[str, float] = field(default_factory=dict)
    policies: dict[str, float] = field(default_factory=dict)
    lineup: int = 0
    own_agents: list[str] | None = None

    def return_of(self, agents: list[str] | None) -> float:
        """The sum over these agents; `None` means all."""
        return self.total if agents is None else sum((self.agents.get(agent, 0.0) for agent in agents), 0.0)

    @property
    def points(self) -> float:
        """1 if the policy earned more than its opponent's agents did on average, 0 if less, and 0.5 for a draw."""
        return game_points(self.policies.get("policy", 0), self.policies.get("opponent", 0))

    def conditions(self) -> dict[str, Any]:
        """The cells of a table's row that say which episode it is."""
        name = {} if self.scenario.name is None else {"name": self.scenario.name}
        return name | {"seed": self.scenario.seed} | flattened(hidden({"options": self.scenario.options or {}}))

    def figures(self) -> dict[str, Any]:
        """The cells of a table's row that say how the episode went."""
        tables = {"metrics": self.metrics, "agents": self.agents, "policies": self.policies}
        return {"return": self.total, "length": self.length, "capped": self.capped} | flattened(tables)


def first_occurrences(*players: Sequence[PlayedEpisode]) -> list[int]:
    """For each episode that these players all played, the index of the first one that it repeats, or else its own.

    Episodes that are equal by chance are still separate draws. So equal ones are repeats only if they share their
    seed, or if nothing is random: all episodes with the same line-up and options are equal.
    """
    episodes = list(zip(*players, strict=True))
    outcomes = [repr([(one.lineup, one.checksum, one.figures()) for one in together]) for together in episodes]
    starts = [(first.lineup, repr(first.scenario.options)) for first, *_ in episodes]
    is_random = len(set(zip(starts, outcomes, strict=True))) > len(set(starts))
    seeds = [first.scenario.seed if is_random else None for first, *_ in episodes]
    firsts: dict[tuple[str, int | None], int] = {}
    return [firsts.setdefault(key, index) for index, key in enumerate(zip(outcomes, seeds, strict=True))]


def _by_name(episodes: Iterable[dict[str, float]]) -> dict[str, list[float]]:
    table: dict[str, list[float]] = {}
    for values in episodes:
        for name, value in values.items():
            table.setdefault(name, []).append(value)
    return table


def _means(table: dict[str, list[float]]) -> dict[str, float]:
    return {name: float(np.mean(values)) for name, values in table.items()}


@dataclass(frozen=True)
class Evaluation:
    """What `evaluate` found, episode by episode. With several agents, a return is the sum of theirs.

    Attributes:
        returns: Each episode's return, before any reward wrappers.
        lengths: Each episode's number of steps.
        capped: How many of the episodes were cut off at `max_episode_steps`.
        agent_returns: Each agent's returns, in the episodes that it took part in.
        policy_returns: For each named policy, the mean over its agents, in the episodes that it played.
        metrics: The values of the `episode_metrics`, in the episodes that gave them.
        win_rate: With an `opponent`, the share of episodes in which the policy's return was the higher, with each
            seat counting equally. It is `None` if the episodes only repeat one game for each seat.
        played: Each episode, with its seed and its own figures.
        distinct_episodes: How many episodes there are without the repeats.
        wins: With an `opponent`, how many of the distinct episodes the policy won. `draws` and `losses` are the rest.
        learner_returns: The sum over the agents whose policies learn; with an `opponent`, the policy's own return.
        rates: With an `opponent`, the shares of wins, draws and losses, and a confidence interval.
        seat_rates: The same for each agent that the policy played.
    """

    returns: list[float]
    lengths: list[int]
    capped: int
    agent_returns: dict[str, list[float]] = field(default_factory=dict)
    policy_returns: dict[str, list[float]] = field(default_factory=dict)
    metrics: dict[str, list[float]] = field(default_factory=dict)
    win_rate: float | None = None
    played: list[PlayedEpisode] = field(default_factory=list, repr=False)
    distinct_episodes: int = 0
    wins: int | None = None
    learner_returns: list[float] = field(default_factory=list)
    draws: int | None = None
    losses: int | None = None
    rates: GameRates | None = None
    seat_rates: dict[str, GameRates] = field(default_factory=dict)

    @classmethod
    def of(cls, played: list[PlayedEpisode], seats: Sequence[str] = (), every_seat: bool = False) -> "Evaluation":
        """The figures of these episodes. Against an opponent, `seats` has the policy's agent in each line-up."""
        if any(SUCCESS_RATE in episode.metrics for episode in played):  # some environments report only successes
            played = [replace(episode, metrics={SUCCESS_RATE: 0.0} | episode.metrics) for episode in played]
        firsts = first_occurrences(played)
        result = cls(
            returns=[episode.total for episode in played],
            lengths=[episode.length for episode in played],
            capped=sum(episode.capped for episode in played),
            agent_returns=_by_name(episode.agents for episode in played),
            policy_returns=_by_name(episode.policies for episode in played),
            metrics=_by_name(episode.metrics for episode in played),
            played=played,
            distinct_episodes=len(set(firsts)),
            learner_returns=[episode.return_of(episode.own_agents) for episode in played],
        )
        if not seats:
            return result
        games = [Game(seats[own.lineup], own.points, first) for own, first in zip(played, firsts, strict=True)]
        rates, points = GameRates.of(games, every_seat), [game.points for game in set(games)]
        by_seat = {seat: [game for game in games if game.seat == seat] for seat in seats}
        return replace(
            result,
            win_rate=None if rates.win_interval is None else rates.win_rate,
            wins=points.count(1),
            draws=points.count(0.5),
            losses=points.count(0),
            rates=rates,
            seat_rates={seat: GameRates.of(own) for seat, own in by_seat.items() if own},
        )

    @property
    def mean_return(self) -> float:
        """The mean of `returns`."""
        return float(np.mean(self.returns))

    @property
    def mean_learner_return(self) -> float:
        """The mean of `learner_returns`."""
        return float(np.mean(self.learner_returns))

    @property
    def std_return(self) -> float:
        """The standard deviation of `returns` (not the error of their mean)."""
        return float(np.std(self.returns))

    @property
    def mean_length(self) -> float:
        """The mean of `lengths`."""
        return float(np.mean(self.lengths))

    @property
    def mean_agent_returns(self) -> dict[str, float]:
        """The means of `agent_returns`."""
        return _means(self.agent_returns)

    @property
    def mean_policy_returns(self) -> dict[str, float]:
        """The means of `policy_returns`."""
        return _means(self.policy_returns)

    @property
    def mean_metrics(self) -> dict[str, float]:
        """The means of `metrics`."""
        return _means(self.metrics)

    def as_dict(self) -> dict[str, Any]:
        """Every figure, as plain data. Those that do not apply are left out."""
        always = ("distinct_episodes", "mean_return", "std_return", "mean_length", "capped", "returns", "lengths")
        tables = ("agent_returns", "policy_returns", "metrics")
        others = (*(f"mean_{name}" for name in tables), *tables)
        figures = {"episodes": len(self.returns)} | {name: getattr(self, name) for name in always}
        figures["seeds"] = [episode.scenario.seed for episode in self.played]
        if self.policy_returns:
            figures |= {"mean_learner_return": self.mean_learner_return, "learner_returns": self.learner_returns}
        if self.rates is not None:
            games = {name: getattr(self, name) for name in ("win_rate", "wins", "draws", "losses")}
            seats = {seat: asdict(rates) for seat, rates in self.seat_rates.items()}
            figures = games | {"rates": asdict(self.rates), "seat_rates": seats} | figures
        return figures | {name: value for name in others if (value := getattr(self, name)) != {}}

    def rows(self) -> list[dict[str, Any]]:
        """A table with one episode a row, as `pandas.DataFrame` takes it."""
        return [{"episode": number} | e.conditions() | e.figures() for number, e in enumerate(self.played, 1)]

    def write_csv(self, path: PathOrUrl) -> None:
        """Write `rows` as a CSV file."""
        write_csv(self.rows(), path)


def flattened(tree: Mapping[Any, Any], prefix: str = "") -> dict[str, Any]:
    """The leaves of nested mappings, under dotted names."""
    leaves: dict[str, Any] = {}
    for key, value in tree.items():
        leaves |= flattened(value, f"{prefix}{key}.") if isinstance(value, Mapping) else {f"{prefix}{key}": value}
    return leaves


def _cell(value: Any, is_option: bool = False) -> Any:
    if isinstance(value, list | tuple | np.ndarray):
        return json.dumps(value, default=lambda part: part.tolist() if hasattr(part, "tolist") else str(part))
    if value is None or isinstance(value, int | float | np.number):
        return value
    text = printable(str(value))
    # An apostrophe keeps text as text: a spreadsheet would run a formula, and an option that is read back as a
    # scenario would become a number, a flag or a list.
    is_formula = text.lstrip().startswith(("=", "+", "-", "@"))
    return f"'{text}" if is_formula or (is_option and _NOT_READ_AS_TEXT.match(text)) else text


def cells_of(row: Mapping[str, Any]) -> dict[str, Any]:
    """A row's names and values as a CSV file holds them."""
    return {_cell(name): _cell(value, name.startswith("options.")) for name, value in row.items()}


def write_csv(rows: Sequence[Mapping[str, Any]], path: PathOrUrl) -> None:
    """Write the rows, in place of any earlier table. A cell that a row lacks is empty."""
    rows = list(map(cells_of, rows))
    try:
        with output_file(path, TABLE) as temporary, temporary.open("w", encoding="utf-8", newline="") as file:
            writer = csv.DictWriter(file, dict.fromkeys(name for row in rows for name in row))
            writer.writeheader()
            writer.writerows(rows)
    except OSError as error:
        raise ConfigError(f"Cannot write {as_path(path)}: {error.strerror}. Choose another place.") from None
