"""Recorded episodes that fill a share of every replay minibatch (Ball et al., 2023)."""

import copy
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np
import torch
from lightning.pytorch.utilities import rank_zero_only

from rlpolicy.batch import MASK, Batch
from rlpolicy.data.offline.dataset import PolicyDataset
from rlpolicy.data.offline.encoding import recorded_units
from rlpolicy.data.offline.prelearner import PreLearner
from rlpolicy.data.offline.source import EpisodeSource, played_by
from rlpolicy.data.offline.spaces import DatasetAgents, Spaces
from rlpolicy.data.offline.table import StepTable, on_device
from rlpolicy.errors import ConfigError, DataError, did_you_mean, printable
from rlpolicy.formats.reading import Recording
from rlpolicy.networks.normalizers import keeping_statistics
from rlpolicy.policy.policy import Policy
from rlpolicy.spaces.agents import AgentSpaces
from rlpolicy.spaces.choose import codec_for, narrowed_like
from rlpolicy.storage import absolute

DemonstrationSource = str | Path | Sequence[str | Path] | Mapping[str, Any]
_OPTIONS = ("path", "schema", "dones", "action_units", "skip_bad_rows", "ignore_final_observation")


def reading_options(given: DemonstrationSource | None) -> dict[str, Any]:
    """Any form of the option `demonstrations`, as a mapping."""
    return dict(given) if isinstance(given, Mapping) else {"path": given}


@contextmanager
def _naming_the_option() -> Iterator[None]:
    try:
        yield
    except DataError as error:
        raise DataError(
            f"The demonstrations cannot be used. {error} (Any options for reading go beside their path, as in "
            "{path: demos/, dones: truncated}.)"
        ) from error


class Demonstrations:
    """The files, which are found at once and read when they meet a policy.

    Args:
        given: Paths; or a mapping of `path` and the options of `OfflineDataModule` that say how to read them.

    Attributes:
        setting: `given` with absolute paths, so that a run can resume from another folder.
    """

    def __init__(self, given: DemonstrationSource, n_step: int, burn_in: int) -> None:
        options = reading_options(given)
        for name in options.keys() - set(_OPTIONS):
            raise ConfigError(
                f"demonstrations takes {', '.join(_OPTIONS)}, not {name!r}.{did_you_mean(name, _OPTIONS)}"
            )
        if not isinstance(options.get("path"), str | Path | Sequence):
            raise ConfigError(
                f"demonstrations needs a path, as in demos/ or {{path: demos/}}, but it is {given!r:.200}."
            )
        with _naming_the_option():
            self._recording = Recording(**options)
        self._n_step, self._burn_in = n_step, burn_in
        path = options["path"]
        paths = [str(absolute(one)) for one in ([path] if isinstance(path, str | Path) else path)]
        path = paths[0] if len(paths) == 1 else paths
        self.setting = options | {"path": path} if isinstance(given, Mapping) else path

    @_naming_the_option()
    def read(self, policy: Policy, spaces: Spaces | AgentSpaces, time_limit: int | None) -> dict[str, PolicyDataset]:
        """The episodes of each policy that may learn, by its name. They must fit the environment's `spaces`."""
        origin, learners = self._recording.origin.copy(), policy.possible_learners()
        origin.max_episode_steps = time_limit
        has_agents = isinstance(spaces, AgentSpaces)
        if not isinstance(spaces, AgentSpaces):
            _refuse_other_spaces((origin.observation_space, origin.action_space), spaces)
            origin.action_space = spaces[1]  # so that the reader says where an action lies outside it
        prelearner = PreLearner(origin, self._n_step, self._burn_in)
        source = EpisodeSource(self._recording, prelearner, False, 0, 0, 0)
        if any(totals.agents for totals in source.groups.values()) != has_agents:
            several, one = ("environment", "data") if has_agents else ("data", "environment")
            raise DataError(f"The {several} has several agents, but the {one} has one.")
        if origin.open_question:
            raise DataError(origin.open_question)
        agents: Mapping[str, Any] = {"": None}
        if isinstance(spaces, AgentSpaces):
            recorded = DatasetAgents.in_environment(source, spaces)
            for (agent, _), name in recorded.names.items():
                _refuse_other_spaces(origin.spaces_of(str(agent)), (spaces.observations[name], spaces.actions[name]))
            agents = recorded.by_policy(policy)
            learners = {name: learner for name, learner in learners.items() if name in agents}
        samples = [
            (learners[name], played_by(one, agents[name])) for name in learners for one in source.sample.values()
        ]
        origin.action_units = recorded_units(self._recording.origin, samples)
        datasets = {
            name: PolicyDataset(learner, source, prelearner, agents[name]) for name, learner in learners.items()
        }
        lines = [f"Demonstrations. {source.describe()}", *source.notes]
        for dataset in datasets.values():
            dataset.refuse_lost_rewards()
            lines += [note for note in dataset.notes() if note not in lines]
        rank_zero_only(print)("\n  ".join(map(printable, lines)))
        return datasets


def _refuse_other_spaces(declared: Spaces, of_env: tuple[Any, Any]) -> None:
    """Compare the spaces that the files declare, if any. Values alone can fit by chance."""
    (observations, actions), (env_observations, env_actions) = declared, of_env
    if observations is not None:
        seen = codec_for(narrowed_like(observations, env_observations), "obs", images=False)
        if seen.signature() != codec_for(env_observations, "obs", images=False).signature():
            raise DataError(f"Their observations are {observations}, but the environment's are {env_observations}.")
    if actions is not None and codec_for(actions, "actions").describe() != codec_for(env_actions, "actions").describe():
        raise DataError(f"Their actions are {actions}, but the environment's are {env_actions}.")


class DemonstrationSteps:
    """One policy's demonstrations during a run. All ranks make it together.

    Attributes:
        table: The steps, on the replay buffer's device.
    """

    def __init__(self, dataset: PolicyDataset, device: torch.device) -> None:
        self._policy, self._prelearner, self._device = dataset.policy, dataset.prelearner, device
        self._recorded = dataset.whole_table()
        self.table = copy.copy(self._recorded)
        self._take_columns(self._recorded)

    def rollout(self) -> Batch:
        """Every step, as `[time, 1]` columns on the policy's device."""
        return on_device(self._policy, self._recorded.rollout())

    def refresh(self) -> None:
        """Run the policy's memory and its own postprocessing over the episodes, with its current weights."""
        if self._prelearner.depends_on_weights(self._policy):
            with keeping_statistics(self._policy), self._policy.acting():  # the normalisers have seen them already
                self._take_columns(self._prelearner.postprocess(self._policy, self._recorded))

    def draw(self, count: int, generator: np.random.Generator) -> np.ndarray:
        """The slots of `count` steps, drawn uniformly."""
        if self._policy.limited_by and MASK not in self._recorded.columns:
            raise DataError(
                "The environment masks its actions, but the demonstrations have no masks, so their targets would "
                "value illegal actions. Record the masks too, as the column action_mask."
            )
        return generator.choice(self.table.steps, count)

    def _take_columns(self, source: StepTable) -> None:
        columns = source.columns.map(lambda column: column.to(self._device))
        if MASK not in columns and (logits := self._policy.distribution.logits):  # an agent's buffer always has masks
            columns[MASK] = columns["resets"].new_ones(source.size, logits)
        self.table.columns = columns
