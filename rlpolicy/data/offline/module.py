"""Offline RL: learning from recorded episodes."""

import os
import time
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any

import gymnasium as gym
import torch
from lightning.pytorch.utilities import rank_zero_only

from rlpolicy.arguments import count, flag, number
from rlpolicy.data.base import DataModule, Progress, dict_spaces, draw_seed, random_state, say_inexact, set_random_state
from rlpolicy.data.iteration import IndexSampler, Iteration, IterationLoader
from rlpolicy.data.offline.dataset import PolicyDataset, RowIterator
from rlpolicy.data.offline.encoding import labels_of, recorded_units
from rlpolicy.data.offline.prelearner import PreLearner
from rlpolicy.data.offline.source import EpisodeSource, played_by
from rlpolicy.data.offline.spaces import DatasetAgents, Spaces, completed_spaces, first_known, given_space
from rlpolicy.envs.episode_metrics import MetricNames, reductions
from rlpolicy.envs.factory import EnvFactory, EnvSource
from rlpolicy.envs.multi_agent import AgentEnvs
from rlpolicy.envs.opening import open_envs
from rlpolicy.envs.seeding import Stream, derive_seed
from rlpolicy.envs.vector import Envs, PlainEnvs
from rlpolicy.envs.wrappers import time_limit
from rlpolicy.errors import CheckpointError, ConfigError, DataError, printable
from rlpolicy.formats.reading import SCHEMA_REORDERED, Recording, align_schema, merge_schemas
from rlpolicy.imports import import_callable
from rlpolicy.policy.off_policy import OffPolicy
from rlpolicy.policy.policy import Policy
from rlpolicy.policy.statistics import RolloutStats
from rlpolicy.ranks import from_all_ranks
from rlpolicy.spaces.agents import AgentSpaces, listed
from rlpolicy.spaces.choose import codec_for, narrowing
from rlpolicy.storage import RemotePath, absolute, is_url

# An iteration's minibatches are gathered at once, so rows as large as images make it shorter.
_ITERATION_BYTES = 2**27


class OfflineDataModule(DataModule):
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
        validation_steps: The most held-out steps that a validation scores.
        iteration_updates: The updates in one iteration, which is a Lightning epoch and a line of the logs.
        stream: Read the files again in every pass. Null does so if they are larger than buffer_megabytes.
        buffer_megabytes: The size of the episodes that a rank holds and shuffles together.
        num_workers: The processes of each rank that read ahead while streaming.
        prelearner: Your own subclass of PreLearner, or its import path.
        observation_keys: The keys of a Dict observation to keep; a.b reaches inside. Null keeps all.
        env_kwargs: As for RolloutDataModule, and so are wrappers and episode_metrics.
    """

    kind = "offline"

    def __init__(
        self,
        path: str | Path | Sequence[str | Path],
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
        self.minibatch_size = count("minibatch_size", minibatch_size, 1, 2**20)
        self.n_step = count("n_step", n_step, 1, 100)
        self.burn_in = count("burn_in", burn_in, 0, 1000)
        self.recorded_states = flag("recorded_states", recorded_states)
        self.validation_share = number("validation_share", validation_share, 0, 0.9)
        self.validation_steps = count("validation_steps", validation_steps)
        self.iteration_updates = count("iteration_updates", iteration_updates, 1, 10**6)
        self.stream = None if stream is None else flag("stream", stream)
        self.buffer_megabytes = number("buffer_megabytes", buffer_megabytes, 1e-6)
        self.num_workers = count("num_workers", num_workers, 0, 256)
        given |= {name: value for name, value in vars(self).items() if name in given}

        self._given_spaces = (
            given_space("observation_space", observation_space),
            given_space("action_space", action_space),
        )
        self._narrow = narrowing(observation_keys, None)
        self._prelearner_class = _prelearner_class(prelearner)
        if env is None and (env_kwargs or wrappers or episode_metrics):
            raise ConfigError("env_kwargs, wrappers and episode_metrics go with an environment. Give env too.")
        self.env_factory = None if env is None else EnvFactory(env, env_kwargs, wrappers)
        self.episode_metrics = reductions(episode_metrics)
        self._reading: dict[str, Any] = {"schema": schema, "dones": dones, "action_units": action_units}
        self._open = partial(
            Recording, path, skip_bad_rows=skip_bad_rows, ignore_final_observation=ignore_final_observation
        )
        self.recording = self._open(**self._reading)

        # Absolute paths are saved, so that a run can resume from another folder.
        paths = [path] if isinstance(path, str | os.PathLike | RemotePath) else path
        self._paths = [str(absolute(one)) for one in paths]
        given["path"] = self._paths[0] if len(self._paths) == 1 else self._paths
        observations, actions = self._given_spaces
        given["observation_space"] = None if observations is None else codec_for(observations, "obs").describe()
        given["action_space"] = None if actions is None else codec_for(actions, "actions").describe()
        super().__init__(given)
        self.save_hyperparameters(self.arguments["init_args"])

        self._source: EpisodeSource | None = None
        self._agents: DatasetAgents | None = None
        self._policy_spaces: dict[str, Spaces] = {}  # by agent, those of policies that are already built
        self._checked_policy: Policy | None = None
        self._datasets: dict[str, PolicyDataset] = {}
        self._rows: dict[str, RowIterator] = {}
        self._seed = 0
        self._load_seconds = 0.0

    def __getstate__(self) -> dict[str, Any]:
        return self.__dict__ | {"_datasets": {}, "_rows": {}, "_checked_policy": None}

    # The episodes and their spaces.

    @property
    def source(self) -> EpisodeSource:
        """The episodes, which are read and checked on first use."""
        if self._source is None:
            self._source = self._read()
        return self._source

    @property
    def infers_spaces(self) -> bool:
        return self.agent_spaces() is None and self._infers_spaces

    def agent_spaces(self, with_state: bool = False) -> AgentSpaces | None:
        _ = self.source  # reading finds the agents and the spaces
        return None if self._agents is None else self._agents.spaces

    def prefer_spaces_of(self, policy: Policy) -> None:
        """Agents whose policies are built keep those spaces, which may hold the schema's categories as numbers."""
        if self.env_factory is None and (spaces := self.agent_spaces()) is not None and self.source.origin.categories:
            self._policy_spaces = {}
            for agent in spaces.agents:
                with suppress(ConfigError):  # no policy plays it yet
                    player = policy.policy_of(agent)
                    self._policy_spaces[agent] = player.observation_space, player.action_space
            self._agents = DatasetAgents.from_data(self.source, self._given_spaces, self._policy_spaces)

    def _spaces(self) -> tuple[gym.Space[Any], gym.Space[Any]]:
        agents = self.agent_spaces()
        return self._single_agent_spaces if agents is None else dict_spaces(agents)

    def _read(self) -> EpisodeSource:
        """Read the files, and settle the spaces: the user's, the environment's, the files' or inferred ones."""
        origin = self.recording.origin.copy()
        env_spaces, env_agents, origin.max_episode_steps = self._inspect_env()
        known = first_known(self._given_spaces, env_spaces, (origin.observation_space, origin.action_space))
        origin.action_space = known[1]  # so that the reader says where an action lies outside it
        self.prelearner = self._prelearner_class(origin, self.n_step, self.burn_in, self.recorded_states)
        size = int(self.buffer_megabytes * 1e6)
        stream = self.recording.size > size if self.stream is None else self.stream
        source = EpisodeSource(self.recording, self.prelearner, stream, size, self.num_workers, self.validation_share)

        self._infers_spaces = known[0] is None or known[1] is None
        self._infers_actions = known[1] is None and env_agents is None and not origin.agent_spaces
        if self._infers_actions:
            with suppress(DataError):  # a built policy's own space may yet settle the units
                samples = [(None, episodes) for episodes in source.sample.values()]
                origin.action_units = recorded_units(self.recording.origin, samples)
        has_agents = any(totals.agents for totals in source.groups.values())
        if self.env_factory is not None and has_agents != (env_agents is not None):
            several, one = ("data", "environment") if has_agents else ("environment", "data")
            raise DataError(f"The {several} has several agents, but the {one} has one. Check env and path.")
        if env_agents is not None:
            self._agents = DatasetAgents.in_environment(source, env_agents)
        elif has_agents:
            self._agents = DatasetAgents.from_data(source, self._given_spaces, self._policy_spaces)
        else:
            observations, actions = completed_spaces(known, source, next(iter(source.groups)))
            self._agents, self._single_agent_spaces = None, (self._narrow(observations), actions)
        return source

    def _inspect_env(self) -> tuple[Spaces, AgentSpaces | None, int | None]:
        """The environment's spaces, or its agents' spaces, and its time limit."""
        if self.env_factory is None:
            return (None, None), None, None
        envs = open_envs(self.env_factory, None, 1, "sync", self._narrow)
        limit = envs.apply(time_limit)[0] if isinstance(envs, PlainEnvs) else None
        if not self.env_factory.is_instance:
            envs.close()
        if not isinstance(envs, Envs) and envs.agent_spaces is not None:
            return (None, None), envs.agent_spaces, None
        assert not isinstance(envs, AgentEnvs)
        return (envs.observations.space, envs.actions.space), None, limit

    # Meeting a policy.

    def check_policy(self, policy: Policy, total_steps: int | None) -> None:
        """Refuse a built policy that cannot learn from this data, and print what it is going to learn from."""
        learners = policy.possible_learners()
        has_learned_from_it = self._read_as_before(learners.values())
        if self._checked_policy is policy:
            return
        source = self.source
        self._check_options(list(learners.values()))
        self._refuse_past_memory(learners.values(), self.minibatch_size)
        agents = {"": None} if self._agents is None else self._agents.by_policy(policy)
        if source.origin.open_question and any(learner.reads_next_step for learner in learners.values()):
            raise DataError(source.origin.open_question)
        learners = {name: learner for name, learner in learners.items() if name in agents}
        samples = [
            (None if self._is_inferred(learner.action_space) else learner, played_by(episodes, agents[name]))
            for name, learner in learners.items()
            for episodes in source.sample.values()
        ]
        source.origin.action_units = recorded_units(self.recording.origin, samples)
        self._datasets = {
            name: PolicyDataset(learner, source, self.prelearner, agents[name]) for name, learner in learners.items()
        }
        if not has_learned_from_it:
            for dataset in self._datasets.values():
                dataset.refuse_lost_rewards()
        for name, learner in learners.items():
            labels = dict((learner.reading or {}).get("labels", {}))
            for episodes in source.sample.values():
                if source.origin.categories and len(played_by(episodes, agents[name])):
                    labels |= labels_of(learner, source.origin, episodes)
            schema = merge_schemas(learner.reading and learner.reading["schema"], self._reading["schema"])
            own = {"path": self._paths, "schema": schema, "action_units": self._reading["action_units"] or "auto"}
            learner.note_reading(self._reading | own | ({"labels": labels} if labels else {}))
        self._checked_policy = policy
        rank_zero_only(print)("\n".join(map(printable, self._describe())))

    def _read_as_before(self, learners: Iterable[Policy]) -> bool:
        """Read the files as these policies' earlier data was read. Returns whether they are that same data."""
        reading, is_same_data = dict(self._reading), False
        for before in filter(None, (learner.reading for learner in learners)):
            reading["schema"] = align_schema(reading["schema"], before["schema"])
            paths = [saved] if isinstance(saved := before.get("path", ()), str) else saved
            if [one if is_url(one) else os.path.abspath(one) for one in paths] == self._paths:
                is_same_data = True
                if reading["dones"] == "auto":
                    reading["dones"] = before["dones"]
                if reading["action_units"] is None and before["action_units"] != "auto":
                    reading["action_units"] = before["action_units"] or self.recording.origin.action_units
        if reading != self._reading:
            self.recording = self._open(**reading)
            if reading["schema"] is not self._reading["schema"]:
                self.recording.origin.notes.append(SCHEMA_REORDERED)
            self.teardown("fit")
            self._reading, self._source = reading, None
        return is_same_data

    def _check_options(self, learners: list[Policy]) -> None:
        for learner in learners:
            if learner.learns_from == "rollout" or learner.reads_state or learner.team_agents:
                raise ConfigError(
                    f"{type(learner).__name__} learns from its own rollouts, not from recorded data. Train BC or "
                    "MARWIL, and start PPO from that checkpoint with init_from."
                )
            if self.minibatch_size < (length := learner.steps_per_row):
                raise ConfigError(f"minibatch_size is {self.minibatch_size}, less than one sequence ({length} steps).")
        if (self.burn_in or self.recorded_states) and all(learner.memory is None for learner in learners):
            raise ConfigError("burn_in and recorded_states are for a memory, but the policy has none. Set memory.")
        if self.burn_in >= (longest := max(totals.longest for totals in self.source.groups.values())):
            raise ConfigError(f"burn_in is {self.burn_in}, but the longest episode has {longest:,} steps. Lower it.")
        if self.n_step > 1 and all(p.learns_from == "offline" and not isinstance(p, OffPolicy) for p in learners):
            raise ConfigError("n_step is for targets that bootstrap, which BC and MARWIL have not. Leave it out.")

    def _is_inferred(self, action_space: gym.Space[Any] | None) -> bool:
        own = self._agents.spaces.actions.values() if self._agents else [self.action_space]
        return self._infers_actions and action_space in own

    def _describe(self) -> Iterator[str]:
        """The data's size, its spaces and units, and all that was dropped, cut or assumed."""
        source = self.source
        yield source.describe()
        yield from (f"  {note}" for note in source.notes)
        for name, dataset in self._datasets.items():
            policy = dataset.policy
            if dataset.agents is not None:
                agents = {f"agent {own} of {player}" if player else f"agent {own}" for own, player in dataset.agents}
                yield f"{name or type(policy).__name__} learns from {listed(sorted(agents))}."
            yield f"  Observations: {policy.observation_space}"
            yield f"  Actions: {policy.action_space}"
            yield from (f"  {note}" for note in dataset.notes())
        if self.infers_spaces:
            yield (
                "The spaces are inferred from the recorded values. A policy fits an environment only if it has that "
                "one's action space, so to test or fine-tune it later, give env or action_space now."
            )

    # Iterations.

    def train_dataloader(self) -> IterationLoader:
        self.check_policy(self._policy, None)
        if not self._rows:  # else Lightning reloads the loader within a run
            self._start_passes()
        size, accumulated = self.minibatch_size, self._trainer.accumulate_grad_batches
        minibatch_bytes = sum(one.row_bytes * (size // one.policy.steps_per_row) for one in self._datasets.values())
        updates = max(min(self.iteration_updates, _ITERATION_BYTES // (minibatch_bytes * accumulated)), 1)
        begin = partial(self._begin_iteration, updates, accumulated)
        return IterationLoader(begin, self.end_iteration, updates * accumulated, size, updates)

    def _begin_iteration(self, updates: int, accumulated: int) -> Iteration:
        """The next rows of each policy that learns, for `updates` updates of `accumulated` minibatches each."""
        policy, started, minibatches = self._policy, time.perf_counter(), updates * accumulated
        with policy.lock:
            policy.begin_iteration(self._horizon(updates))
            if idle := policy.current_learners().keys() - self._datasets.keys():
                raise DataError(f"policies_to_train chose {idle.pop()!r}, for which the data has no episode.")
            samplers = {name: self._next_minibatches(name, minibatches) for name in policy.current_learners()}
        self._load_seconds = time.perf_counter() - started
        if self._total_steps is not None:  # a run's last iteration has the shapes of every other, and stops early
            updates = min(updates, max(self._total_steps - policy.counters.steps, 1))
        return Iteration(samplers, minibatches, burst=updates * accumulated)

    def _next_minibatches(self, name: str, minibatches: int) -> IndexSampler:
        learner = self._datasets[name].policy
        size = self.minibatch_size // learner.steps_per_row
        with learner.acting():
            storage = self._rows[name].take(minibatches * size).to(learner.device)
        rows = torch.arange(minibatches * size, device=learner.device).view(minibatches, size)
        keep = torch.ones_like(rows, dtype=torch.bool)
        return IndexSampler(self._trainer.precision_plugin.convert_input(storage), rows, keep)

    def end_iteration(self) -> dict[str, float]:
        self._policy.count_steps(RolloutStats(0, [], [], {"load": self._load_seconds}))
        return {
            f"data/{_prefix(name)}passes": float(self._rows[name].passes) for name in self._policy.current_learners()
        }

    def held_out_scores(self) -> dict[str, float]:
        """The means of what `training_step` returns on the held-out steps, by the names under which they are logged."""
        policy, started, scores = self._policy, time.perf_counter(), dict[str, float]()
        group = "test" if self._trainer.testing else "val"
        if not self._rows:
            self._hold_out_without_fit(policy)
        for name in policy.current_learners():
            if name in self._datasets and (steps := self._datasets[name].validation) is not None:
                with policy.lock:
                    scores |= {f"{group}/{_prefix(name)}{key}": value for key, value in steps.score().items()}
        return scores | ({"time/validate_seconds": time.perf_counter() - started} if self._rows else {})

    def _hold_out_without_fit(self, policy: Policy) -> None:
        """Without a `validation_share`, all the data is held out, provided that the policy has not learned from it."""
        readings = [(learner, learner.reading) for learner in policy.possible_learners().values()]
        if not self.validation_share and self._read_as_before(learner for learner, _ in readings):
            raise ConfigError(
                "The policy has learned from this data, and there is nothing else to score it on. Give env, other "
                "data, or the validation_share that it was trained with."
            )
        self.check_policy(policy, None)
        for learner, reading in readings:
            learner.note_reading(reading)  # it learns nothing from this data
        for dataset in self._datasets.values():
            dataset.hold_out(self.validation_steps, self.minibatch_size)

    def _horizon(self, steps_per_iteration: int) -> int | None:
        """Here Lightning's `max_steps` gives a run's length too, because both count updates."""
        trainer = self._trainer
        if self._total_steps is None and trainer.max_steps != -1:
            return self._policy.counters.steps + trainer.max_steps - trainer.global_step
        return super()._horizon(steps_per_iteration)

    def teardown(self, stage: str) -> None:
        """Stop the workers. The episodes stay in memory for another run."""
        super().teardown(stage)
        iterators, self._rows, self._datasets, self._checked_policy = self._rows, {}, {}, None
        for rows in iterators.values():
            rows.close()

    # The place in the data.

    def _start_passes(self) -> None:
        """Start each policy's rows: where a checkpoint left off, if the data is the same, and otherwise anew."""
        trainer, policy, progress = self._trainer, self._policy, self._take_loaded_progress()
        seed = derive_seed(from_all_ranks(draw_seed())[0], Stream.MINIBATCHES, policy.counters.steps)
        if progress and not self._is_same_data(progress):
            say_inexact(trainer, "A new pass begins", progress.get("problem", "the data or its split is another"))
            progress = None
        try:
            self._seed = int(progress["seed"]) if progress else seed
            for index, (name, dataset) in enumerate(self._datasets.items()):
                own_seed = derive_seed(self._seed, Stream.MINIBATCHES, index)
                survey = not policy.counters.offline_updates
                self._rows[name] = dataset.start(own_seed, trainer.global_rank, trainer.world_size, survey)
                if self.validation_share:
                    dataset.hold_out(self.validation_steps, self.minibatch_size)
                if progress:
                    self._rows[name].load_state_dict(progress["feeds"][name])
            if progress:
                set_random_state(progress["random"], policy.device)
        except KeyError as error:
            if not progress:
                raise
            raise CheckpointError(f"The checkpoint's place in the data is damaged: {error!r}.") from error

    def _fingerprint(self) -> dict[str, list[Any]]:
        source, groups = self.source, self.source.groups.values()
        return {
            "data": [len(source), source.held_out, list(self._datasets), *(totals.steps for totals in groups)],
            "content": [source.origin.action_units, *(totals.checksum for totals in groups)],
        }

    def _is_same_data(self, progress: Progress) -> bool:
        """Older progress holds no `content`, and can be judged only by its counts."""
        own = self._fingerprint()
        return bool(progress.get("data") == own["data"] and progress.get("content", own["content"]) == own["content"])

    def _progress(self) -> Progress | None:
        if not self._rows:
            return None
        positions = {name: rows.state_dict() for name, rows in self._rows.items()}
        streams = random_state(self._policy.device)
        return self._fingerprint() | {"seed": self._seed, "feeds": positions, "random": streams}


def _prefix(policy_name: str) -> str:
    return f"{policy_name}/" if policy_name else ""


def _prelearner_class(given: type[PreLearner] | str | None) -> type[PreLearner]:
    found = import_callable(given) if isinstance(given, str) else given or PreLearner
    if not (isinstance(found, type) and issubclass(found, PreLearner)):
        raise ConfigError(f"prelearner must be a subclass of rlpolicy.PreLearner, but it is {given!r}.")
    return found
