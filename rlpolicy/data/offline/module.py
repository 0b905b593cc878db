"""Learning from recorded data."""

import os
from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any

import gymnasium as gym
from lightning.pytorch.utilities import rank_zero_only

from rlpolicy.arguments import count, flag, number, record
from rlpolicy.data.loader import sequence_length
from rlpolicy.data.offline.casting import DatasetAgents, Spaces, given_space, played_by, spaces_of
from rlpolicy.data.offline.encoding import recorded_units
from rlpolicy.data.offline.iterations import OfflineIterations
from rlpolicy.data.offline.lessons import PolicyDataset
from rlpolicy.data.offline.prelearner import PreLearner
from rlpolicy.data.offline.report import describe
from rlpolicy.data.offline.source import Source
from rlpolicy.envs.episode_metrics import MetricNames, reductions
from rlpolicy.envs.factory import EnvFactory, EnvSource
from rlpolicy.envs.games import AgentEnvs
from rlpolicy.envs.layers import layers
from rlpolicy.envs.opening import open_envs
from rlpolicy.envs.vector import PlainEnvs
from rlpolicy.errors import ConfigError, DataError, printable
from rlpolicy.formats.reading import Recording
from rlpolicy.formats.schema import REORDERED, in_order_of, merged
from rlpolicy.imports import import_callable
from rlpolicy.policy.off_policy import OffPolicy
from rlpolicy.policy.policy import Policy
from rlpolicy.spaces.agents import AgentSpaces
from rlpolicy.spaces.choose import codec_for, narrowing

Paths = str | Path | Sequence[str | Path]


def _time_limit(env: Any) -> int | None:
    return min((one._max_episode_steps for one in layers(env) if isinstance(one, gym.wrappers.TimeLimit)), default=None)


class OfflineDataModule(OfflineIterations):
    """Hands out minibatches of recorded steps. With it, total_steps counts gradient updates.

    Args:
        path: A file, a folder, a glob or a list of those, in any format that `rlpolicy inspect` reads.
        env: Gives the spaces, and serves evaluation. Training never steps it, and needs none.
        minibatch_size: Steps in one gradient update, for each policy and rank. With memory it is rounded down to
            whole sequences.
        schema: The files' own names for obs, actions, rewards and the other columns.
        observation_space: In place of the environment's, the files' or an inferred one; likewise action_space.
        action_units: Whether continuous actions are in the environment's units or the policy's (about -1 to 1).
            Null takes what the files or the values say, and refuses data that does not tell.
        ignore_final_observation: Use no observation from after an episode's last step, even if the files have one.
        dones: What an end means where no flag says which kind it is: terminated, truncated, or time_limit (the longest
            episodes are truncated, and the others terminal). auto takes what the data says, and refuses to guess.
        skip_bad_rows: Leave out broken rows and report their number, in place of an error.
        n_step: How many rewards are summed before a target bootstraps.
        burn_in: With memory, the steps that only warm the state up before each sequence.
        recorded_states: Start sequences from the files' state_in columns, not from the policy's own states.
        validation_share: The share of the episodes to hold out. The loss on them is logged under val/.
        validation_steps: The most held-out steps that are scored after each iteration.
        iteration_updates: The updates in one iteration, which is a Lightning epoch and a line of the logs.
        stream: Read the files again in every pass. Null does so if they are larger than buffer_megabytes.
        buffer_megabytes: The size of the episodes that a rank holds and shuffles together.
        num_workers: The processes of each rank that read ahead while streaming.
        prelearner: Your own subclass of PreLearner, or its import path.
        observation_keys: The keys of a Dict observation to keep; a.b reaches inside. Null keeps all.
        env_kwargs: As for RolloutDataModule, and so are wrappers and episode_metrics.
    """

    kind, vectorization = "offline", "sync"

    def __init__(
        self,
        path: Paths,
        env: EnvSource | None = None,
        minibatch_size: int = 256,
        *,
        schema: Mapping[str, Any] | None = None,
        observation_space: gym.Space[Any] | Mapping[str, Any] | None = None,
        action_space: gym.Space[Any] | Mapping[str, Any] | None = None,
        action_units: str | None = None,
        ignore_final_observation: bool = False,
        dones: str = "auto",
        skip_bad_rows: bool = False,
        n_step: int = 1,
        burn_in: int = 0,
        recorded_states: bool = False,
        validation_share: float = 0.0,
        validation_steps: int = 10_000,
        iteration_updates: int = 250,
        stream: bool | None = None,
        buffer_megabytes: float = 1000,
        num_workers: int = 1,
        prelearner: type[PreLearner] | str | None = None,
        observation_keys: Sequence[str] | None = None,
        env_kwargs: Mapping[str, Any] | None = None,
        wrappers: Sequence[Any] | None = None,
        episode_metrics: MetricNames | None = None,
    ) -> None:
        given = {name: value for name, value in locals().items() if name not in ("self", "__class__")}
        super().__init__()
        self.minibatch_size = count("minibatch_size", minibatch_size, 1, 2**20)
        self.n_step, self.burn_in = count("n_step", n_step, 1, 100), count("burn_in", burn_in, 0, 1000)
        self.recorded_states = flag("recorded_states", recorded_states)
        self.validation_share = number("validation_share", validation_share, 0, 0.9)
        self.validation_steps = count("validation_steps", validation_steps)
        self.iteration_updates = count("iteration_updates", iteration_updates, 1, 10**6)
        self.stream = None if stream is None else flag("stream", stream)
        self.buffer_megabytes = number("buffer_megabytes", buffer_megabytes, 1e-6)
        self.num_workers = count("num_workers", num_workers, 0, 256)
        given |= {name: value for name, value in vars(self).items() if name in given}
        self._given = tuple(given_space(name, given[name]) for name in ("observation_space", "action_space"))
        self._narrow = narrowing(observation_keys, None)
        self._prelearner_class = (
            import_callable(prelearner) if isinstance(prelearner, str) else prelearner or PreLearner
        )
        if not (isinstance(self._prelearner_class, type) and issubclass(self._prelearner_class, PreLearner)):
            raise ConfigError(f"prelearner must be a subclass of rlpolicy.PreLearner, but it is {prelearner!r}.")
        if env is None and (env_kwargs or wrappers or episode_metrics):
            raise ConfigError("env_kwargs, wrappers and episode_metrics go with an environment. Give env too.")
        self.recipe = None if env is None else EnvFactory(env, env_kwargs, wrappers)
        self.episode_metrics = reductions(episode_metrics)
        self._reading: dict[str, Any] = {"schema": schema, "dones": dones, "action_units": action_units}
        self._open = partial(
            Recording, path, skip_bad_rows=skip_bad_rows, ignore_final_observation=ignore_final_observation
        )
        self.recording = self._open(**self._reading)
        # The policy saves these, so that a run can resume from another folder.
        paths = [os.path.abspath(os.path.expanduser(one)) for one in ([path] if isinstance(path, str | Path) else path)]
        given["path"], self._paths = paths[0] if len(paths) == 1 else paths, paths
        for name, column, space in zip(
            ("observation_space", "action_space"), ("obs", "actions"), self._given, strict=True
        ):
            given[name] = None if space is None else codec_for(space, column).describe()
        self.arguments = record(given)
        self.save_hyperparameters(self.arguments["init_args"])
        self._source: Source | None = None
        self._built_spaces: dict[str, Spaces] = {}

    def _of_env(self) -> tuple[Any, Any, AgentSpaces | None, int | None]:
        """The environment's spaces or roster, and its time limit."""
        if self.recipe is None:
            return None, None, None, None
        envs = open_envs(self.recipe, None, 1, "sync", self._narrow)
        limit = envs.apply(_time_limit)[0] if isinstance(envs, PlainEnvs) else None
        if not self.recipe.is_instance:
            envs.close()
        if isinstance(envs, AgentEnvs):
            return None, None, envs.roster, None
        return envs.observations.space, envs.actions.space, None, limit

    @property
    def source(self) -> Source:
        """The episodes, which are read and checked on first use."""
        if self._source is not None:
            return self._source
        origin = self.recording.origin.copy()
        *of_env, roster, origin.max_episode_steps = self._of_env()
        choices = zip(self._given, of_env, (origin.observation_space, origin.action_space), strict=True)
        known = tuple(next((space for space in spaces if space is not None), None) for spaces in choices)
        origin.action_space = known[1]  # so that the reader names the place of an action outside it
        self.prelearner = self._prelearner_class(origin, self.n_step, self.burn_in, self.recorded_states)
        size = int(self.buffer_megabytes * 1e6)
        stream = self.recording.size > size if self.stream is None else self.stream
        source = Source(self.recording, self.prelearner, stream, size, self.num_workers, self.validation_share)
        self._infers_actions = known[1] is None and roster is None and not origin.agent_spaces
        if self._infers_actions:
            with suppress(DataError):  # a built policy's own space may yet settle them
                origin.action_units = recorded_units(
                    self.recording.origin, [(None, one) for one in source.sample.values()]
                )
        has_agents = any(totals.agents for totals in source.groups.values())
        if self.recipe is not None and has_agents != (roster is not None):
            which = ("data", "environment") if has_agents else ("environment", "data")
            raise DataError(f"The {which[0]} has several agents, but the {which[1]} has one. Check env and path.")
        self._crew = DatasetAgents.of(source, origin, roster, self._given, self._built_spaces) if has_agents else None  # type: ignore[arg-type]
        if self._crew is None:
            seen, acted, self._inferred = spaces_of(source, origin, next(iter(source.groups)), known)  # type: ignore[arg-type]
            self._spaces = self._narrow(seen), acted
        else:
            tables = self._crew.roster.observations, self._crew.roster.actions
            self._spaces, self._inferred = tuple(gym.spaces.Dict(dict(table)) for table in tables), False  # type: ignore[assignment]
        self._source = source
        return source

    @property
    def observation_space(self) -> gym.Space[Any]:
        """The user's, the environment's, the files' or an inferred one; with several agents, a `Dict` of each one's."""
        _ = self.source
        return self._spaces[0]

    @property
    def action_space(self) -> gym.Space[Any]:
        """As `observation_space`."""
        _ = self.source
        return self._spaces[1]

    @property
    def infers_spaces(self) -> bool:
        """Whether a space is a guess from the recorded values."""
        _ = self.source
        return self._inferred

    def roster(self, with_state: bool = False) -> AgentSpaces | None:
        """The agents of multi-agent data; `None` for any other."""
        _ = self.source
        return None if self._crew is None else self._crew.roster

    def prefer_spaces_of(self, policy: Policy) -> None:
        """Agents whose policies are built keep those spaces, which may hold the schema's categories as numbers."""
        if self.recipe is None and (roster := self.roster()) is not None and self.prelearner.origin.categories:
            self._built_spaces = {}
            for agent in roster.agents:
                with suppress(ConfigError):  # no policy plays it yet
                    player = policy.policy_of(agent)
                    self._built_spaces[agent] = player.observation_space, player.action_space
            self._crew = DatasetAgents.of(self.source, self.prelearner.origin, None, self._given, self._built_spaces)  # type: ignore[arg-type]

    def _is_inferred(self, action_space: gym.Space[Any]) -> bool:
        own = self._crew.roster.actions.values() if self._crew else [self._spaces[1]]
        return self._infers_actions and action_space in own

    def _read_for(self, learners: Iterable[Policy]) -> bool:
        """Read the files as these policies' earlier data was read. Returns whether they are that same data."""
        reading, knows_data = dict(self._reading), False
        for before in filter(None, (learner.reading for learner in learners)):
            reading["schema"] = in_order_of(reading["schema"], before["schema"])
            paths = before.get("path", ())
            if list(map(os.path.abspath, [paths] if isinstance(paths, str) else paths)) == self._paths:
                knows_data = True
                if reading["dones"] == "auto":
                    reading["dones"] = before["dones"]
                if reading["action_units"] is None and before["action_units"] != "auto":
                    reading["action_units"] = before["action_units"] or self.recording.origin.action_units
        if reading != self._reading:
            self.recording = self._open(**reading)
            if reading["schema"] is not self._reading["schema"]:
                self.recording.origin.notes.append(REORDERED)
            self.teardown("fit")
            self._reading, self._source = reading, None
        return knows_data

    def check_policy(self, policy: Policy, total_steps: int | None) -> None:
        """Refuse a built policy that cannot learn from this data, and say what it is going to learn from."""
        learners = policy.possible_learners()
        knows_data = self._read_for(learners.values())
        if self._prepared_for is policy:
            return
        source = self.source
        for learner in learners.values():
            if learner.learns_from == "rollout" or learner.reads_state:
                raise ConfigError(
                    f"{type(learner).__name__} learns from its own rollouts, not from recorded data. Train BC or "
                    "MARWIL, and start PPO from that checkpoint with init_from."
                )
            if self.minibatch_size < (length := sequence_length(learner)):
                raise ConfigError(f"minibatch_size is {self.minibatch_size}, less than one sequence ({length} steps).")
        if (self.burn_in or self.recorded_states) and all(learner.memory is None for learner in learners.values()):
            raise ConfigError("burn_in and recorded_states are for a memory, but the policy has none. Set memory.")
        if self.burn_in >= (longest := max(totals.longest for totals in source.groups.values())):
            raise ConfigError(f"burn_in is {self.burn_in}, but the longest episode has {longest:,} steps. Lower it.")
        if self.n_step > 1 and all(
            p.learns_from == "offline" and not isinstance(p, OffPolicy) for p in learners.values()
        ):
            raise ConfigError("n_step is for targets that bootstrap, which BC and MARWIL have not. Leave it out.")
        teachers = {"": None} if self._crew is None else self._crew.teachers(policy)
        origin = self.prelearner.origin
        if origin.open_question and any(learner.reads_next_step for learner in learners.values()):
            raise DataError(origin.open_question)
        taught = {name: learner for name, learner in learners.items() if name in teachers}
        origin.action_units = recorded_units(
            self.recording.origin,
            [
                (None if self._is_inferred(learner.action_space) else learner, played_by(episodes, teachers[name]))
                for name, learner in taught.items()
                for episodes in source.sample.values()
            ],
        )
        self._lessons = {
            name: PolicyDataset(learner, source, self.prelearner, teachers[name]) for name, learner in taught.items()
        }
        if not knows_data:
            for lessons in self._lessons.values():
                lessons.refuse_lost_rewards()
        for learner in taught.values():
            schema = merged(learner.reading and learner.reading["schema"], self._reading["schema"])
            own = {"path": self._paths, "schema": schema, "action_units": self._reading["action_units"] or "auto"}
            learner.reading = self._reading | own
        self._prepared_for = policy
        rank_zero_only(print)("\n".join(map(printable, describe(origin, source, self._lessons, self._inferred))))
