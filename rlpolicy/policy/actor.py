"""Choosing actions for several environments: one forward pass a step, and the state of each episode.

Only the methods that run torch import it, so that a runner process need not.
"""

from __future__ import annotations

from collections import ChainMap
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import TYPE_CHECKING, Any, Protocol

import numpy as np

from rlpolicy.columns import MASK, leaves, map_leaves
from rlpolicy.distributions.draws import Generator
from rlpolicy.policy.behaviours import ROW_PLACES, Behaviour, State
from rlpolicy.policy.pool import Network, VersionPool, Versions
from rlpolicy.policy.spec import ActingSpec

if TYPE_CHECKING:
    from torch import Tensor

    from rlpolicy.batch import Batch
    from rlpolicy.policy.model import Head, Model
    from rlpolicy.policy.numpy_backend import Backend

Step = dict[str, Any]
"""One step's columns, as numpy arrays with a row for each environment."""

_BEHAVIOUR = "behaviour_inputs"


class ActorSource(Protocol):
    """What an `Actor` asks of its policy whenever it syncs."""

    @property
    def acting_spec(self) -> ActingSpec:
        """Its spaces and options."""

    def acting_backend(self) -> Backend:
        """Its model, with the newest weights."""

    def acting_exploration(self) -> Behaviour:
        """How it explores now."""


class Actor:
    """Collecting, evaluating and `compute_actions` all act through one of these, so they cannot disagree.

    `policy.new_actor` makes one. Call `sync` after the weights change. Call `act` in evaluation mode and without
    gradients, as within `policy.acting()`, unless `uses_numpy`.

    Args:
        source: The policy.
        explore: Draw actions from the policy's exploration; else take the likeliest ones.
        agents: Whose each row is, for a policy that tells the agents of a team apart.
        exploration_state: What the exploration remembers, if it is to outlive this actor.
        takes_stored: Observations come in stored form. By default they are raw, as `Preprocessor` takes them.
            Stacked frames and rollouts keep the form that was given.
        extra_outputs: Gives more columns to keep from a step, from those that it has.

    Attributes:
        keeps_arrays: Set this to have `rollout` give a dict of numpy arrays in place of a `Batch`.
        spec: The policy's spaces and options, as of the last `sync`.
        state: The state that `History` describes; `None` before the first step.
        inputs: What the networks took at the last step.
        uses_numpy: Whether each step runs wholly in numpy.
        needs_torch: Whether any part of a step runs in torch.
        follows_weights: Whether it acts through views of the weights, and so needs no `sync` after an update.
        remembers: Whether it has any state, and so needs `observe`.
        row_places: Set this if the rows are not in the order of their environments: each one's place in that order.
        pool: If it plays past versions, these take the place of the policy's own network.
    """

    def __init__(
        self,
        source: ActorSource,
        explore: bool,
        agents: Sequence[int] | None = None,
        *,
        exploration_state: State | None = None,
        takes_stored: bool = False,
        extra_outputs: Callable[[Batch], Mapping[str, Tensor]] | None = None,
    ) -> None:
        self.explore, self.source, self.keeps_arrays = explore, source, False
        self._takes_stored, self._extra_outputs = takes_stored, extra_outputs
        self.agent_ids = None if agents is None else np.array(agents, np.int64)
        self.state: list[np.ndarray] | None = None
        self.prev_rewards: np.ndarray | None = None
        self.inputs: dict[str, Any] = {}
        self._frames: Any = None
        self._starts: np.ndarray | None = None
        self._exploration_state = {} if exploration_state is None else exploration_state
        self.row_places: np.ndarray | None = None
        self.pool: VersionPool | None = None
        self.sync()

    def play_versions(self, versions: Callable[[], Versions]) -> None:
        """From now on act with these versions of the policy. Call `pool.assign` before each step."""
        self.pool, self._takes_stored = VersionPool(versions, self._network_of), True  # each converts for itself
        self.sync()

    def _network_of(self, version: Any) -> Network:
        actor = version.new_actor(self.explore)
        return lambda inputs: actor.run_network(inputs | {"obs": actor.spec.preprocessor(inputs["obs"])})

    def sync(self, model: Model | None = None) -> None:
        """Take up the policy's newest weights, or from now until the next call, those of another `model`."""
        spec = self.spec = self.source.acting_spec
        if model is None:
            backend = self.backend = self.source.acting_backend()
        else:
            from rlpolicy.policy.numpy_backend import Backend

            backend = self.backend = Backend(model, spec.device)
        self._preprocess = None if self._takes_stored else spec.preprocessor
        self._family: Any = spec.distribution  # what is drawn from, whose methods depend on `squashes` and `walks`
        self._recentre: Callable[[np.ndarray], np.ndarray] | None = None
        self._noisy_head: Head | None = None
        exploration = self.source.acting_exploration()
        self._exploration = exploration if self.explore and not exploration.is_plain else None
        if self._exploration is not None:
            if self._family.squashes and exploration.in_action_units:
                squashed: Any = spec.distribution
                self._recentre, self._family = squashed.around_mode, squashed.without_tanh()
            if (head := exploration.actor(backend.head)) is not backend.head:
                self._noisy_head = head
        is_simple = self._noisy_head is None and self._extra_outputs is None and not spec.samples_by_itself
        self._numpy_outputs = backend.outputs if is_simple and self.pool is None else None
        self.uses_numpy = self._numpy_outputs is not None
        self.needs_torch = not is_simple or (backend.outputs or backend.step) is None
        self.follows_weights = self.uses_numpy and backend.cpu_copy is None
        self.remembers = not spec.history.is_empty or self._exploration is not None
        if self.pool is not None:
            self.pool.sync()

    def follow(self, source: ActorSource | Versions) -> None:
        """Go on with the same episodes for another copy of the policy, or of its versions."""
        self.source = source.players[0] if isinstance(source, Versions) else source
        if isinstance(source, Versions) and self.pool is not None:
            self.pool.follow(lambda: source)
        self.sync()

    def noise(self, shape: tuple[int, ...], generator: Generator) -> np.ndarray | None:
        """The random numbers for `act`, with these leading axes; `None` if it does not explore."""
        return self.spec.distribution.noise(shape, generator) if self.explore else None

    def act(self, obs: Any, mask: np.ndarray | None, trees: Sequence[Any] | None, noise: np.ndarray | None) -> Step:
        """Choose an action for each row of observations, within its mask or its tree."""
        step: Step = {} if mask is None else {MASK: mask}
        if self._numpy_outputs is not None and (self.follows_weights or self._suits_cpu(obs)):
            inputs = self._numpy_outputs(obs if self._preprocess is None else self._preprocess(obs))
        else:
            inputs = self._run_model(obs, step)
        if mask is not None:
            np.copyto(inputs[:, : mask.shape[1]], -np.inf, where=~mask)
        step["action_dist_inputs"] = behaviour = inputs
        if self._exploration is not None:
            inputs = inputs if self._recentre is None else self._recentre(inputs)
            state: Any = self._exploration_state
            if self.row_places is not None:
                state = ChainMap(state, {ROW_PLACES: self.row_places})
            step[_BEHAVIOUR] = behaviour = self._exploration.behaviour(inputs, state)
        if trees is None:
            actions = self._family.draw(behaviour, noise)
        else:
            actions, step[MASK] = self._family.walk(behaviour, noise, trees)
        if self._exploration is not None:
            actions = self._exploration.drawn(actions, inputs, self._exploration_state)
        step["actions"] = actions
        if not self.uses_numpy:
            self._finish(step)
        return step

    def _suits_cpu(self, obs: Any) -> bool:
        return self.backend.cpu_copy is None or self.backend.cpu_copy.suits(obs)

    def _run_model(self, obs: Any, step: Step) -> np.ndarray:
        self.recall(obs, step)
        outputs, state = (self.pool or self.run_network)(self.inputs)
        if state is not None:
            step["new_state_in"] = state
        return outputs

    def run_network(self, inputs: dict[str, Any]) -> tuple[np.ndarray, np.ndarray | None]:
        """The distribution's inputs and the memory's new state. It changes nothing in the actor."""
        backend, is_quick = self.backend, self._noisy_head is None and self._suits_cpu(inputs["obs"])
        if is_quick and self._numpy_outputs is not None:
            return self._numpy_outputs(inputs["obs"]), None
        if is_quick and backend.step is not None:
            return backend.step(inputs)
        if is_quick and backend.cpu_copy is not None:
            outputs, state = backend.cpu_copy.step(inputs)
        else:
            outputs, state = self.on_device(backend.model.step, inputs, self._noisy_head)
        # The outputs may be a view of an input or of a weight.
        return outputs.float().numpy().copy(), None if state is None else state.float().numpy()

    def on_device(self, function: Callable[..., Any], *arguments: Any) -> Any:
        """Call `function` with arrays as tensors of the policy's device and type, and give its tensors on the CPU."""
        import torch
        from torch.utils._pytree import tree_map

        device, dtype = self.spec.device, self.spec.dtype
        arguments = map_leaves(lambda x: torch.from_numpy(x) if isinstance(x, np.ndarray) else x, arguments)
        if device.type == "cpu" and dtype == torch.float32:
            return function(*arguments)

        def moved(to: Any, floats: Any) -> Callable[[Any], Any]:
            return lambda x: x.to(to, floats if x.is_floating_point() else x.dtype) if torch.is_tensor(x) else x

        with torch.no_grad():  # an actor that uses numpy sends many rows here, outside `acting()`
            return tree_map(moved("cpu", torch.float32), function(*tree_map(moved(device, dtype), arguments)))

    def _call_hook(self, hook: Callable[..., Any], columns: Step, *arguments: Any) -> Any:
        """`on_device`, for a user's function of a `Batch`."""
        from rlpolicy.batch import Batch

        return self.on_device(lambda tensors: hook(Batch(tensors), *arguments), columns)

    def recall(self, obs: Any, step: Step) -> None:
        """Set `inputs` for these observations, and note in `step` what the loss will need of them."""
        history = self.spec.history
        if self._preprocess is not None and history.frames == 1:
            obs = self._preprocess(obs)
        if history.is_empty:
            self.inputs = {"obs": obs}
            return
        if self.state is None:
            self.state = history.initial(obs)
        if self.prev_rewards is None:
            self.prev_rewards = np.zeros(len(leaves(obs)[0]), np.float32)
        self.inputs = history.recall(obs, self.state, self.prev_rewards, self.agent_ids)
        step.update({name: value for name, value in self.inputs.items() if name != "obs"})
        if history.frames > 1:
            self._frames = step["obs"] = self.inputs["obs"]
            if self._preprocess is not None:
                self.inputs["obs"] = self._preprocess(step["obs"])
        if history.memory:
            step["resets"] = np.ones(len(self.prev_rewards), bool) if self._starts is None else self._starts

    def _finish(self, step: Step) -> None:
        """Add the extra outputs to a step that has its actions, and move the state on."""
        spec = self.spec
        if self._extra_outputs is not None:
            extras = self._call_hook(self._extra_outputs, step | self.inputs)
            step.update({name: column.numpy() for name, column in extras.items()})
        if spec.history.is_empty:
            return
        if spec.history.action_columns:  # as the environment gets it, which is all that a caller can repeat
            step["new_prev_actions"] = spec.encode_actions(spec.decode_actions(step["actions"]))
        self.state = spec.history.remember(
            {"obs": self._frames}, step.get("new_state_in"), step.get("new_prev_actions")
        )

    def observe(self, rewards: np.ndarray, restarted: np.ndarray) -> None:
        """Take the step's rewards, and `reset` the rows whose episode has `restarted`."""
        if self.spec.history.uses_reward:
            self.prev_rewards = rewards.astype(np.float32)
        self.reset(restarted)

    def reset(self, rows: np.ndarray) -> None:
        """The rows that are marked true begin a new episode at the next step, and the others go on."""
        self._starts = rows
        if not np.count_nonzero(rows):
            return
        if self.state:
            self.state = [_zeroed(part, rows) for part in self.state]
        if self.prev_rewards is not None and self.spec.history.uses_reward:
            self.prev_rewards = _zeroed(self.prev_rewards, rows)
        for array in self._exploration_state.values():
            array[rows] = 0

    @contextmanager
    def only(self, rows: np.ndarray) -> Iterator[None]:
        """Acting within this context leaves the state of all but the marked `rows` as it was."""
        before, noise = self.state, dict(self._exploration_state)
        yield
        if self.remembers and not rows.all():
            self.state = self.state and [part.copy() for part in self.state]
            for index, part in enumerate(self.state or ()):
                part[~rows] = before[index][~rows] if before else 0
            for name, array in self._exploration_state.items():
                array[~rows] = noise[name][~rows] if name in noise else 0

    def score(self, step: Step) -> None:
        """Add `action_logp`, the true log-probability of each action, to columns of any number of rows."""
        if "action_dist_inputs" in step:
            behaviour, walked = step.pop(_BEHAVIOUR, step["action_dist_inputs"]), self._family.walks
            step["action_logp"] = self._family.score(behaviour, step["actions"], step.get(MASK) if walked else None)
            if self._exploration is not None:
                step["action_logp"] += self._exploration.log_correction(step["actions"])

    def rollout(self, steps: list[Step], **columns: Any) -> Batch:
        """A `[time, env]` batch of these steps, and of the environments' `columns` (`obs` and `new_obs` too)."""
        if stacks := [step.pop("obs") for step in steps if "obs" in step]:
            columns["obs"] = map_leaves(lambda *parts: np.stack(parts), *stacks)
        return self._batch({name: np.concatenate([step[name] for step in steps]) for name in steps[0]}, columns)

    def packed_rollout(self, steps: Step, **columns: Any) -> Batch:
        """`rollout`, of steps that are `[time, env]` arrays already."""
        columns["obs"] = steps.pop("obs", columns["obs"])
        return self._batch({name: column.reshape(-1, *column.shape[2:]) for name, column in steps.items()}, columns)

    def _batch(self, own: Step, columns: dict[str, Any]) -> Batch:
        shape = columns["valid"].shape
        self.score(own)
        columns |= {name: column.reshape(*shape, *column.shape[1:]) for name, column in own.items()}
        if self.spec.history.frames > 1:
            columns["new_obs"] = self.spec.history.next_frames(columns["obs"], columns["new_obs"])
        for name, source in (("prev_rewards", "rewards"), ("agent_ids", "agent_ids")):
            if name in columns:
                columns[f"new_{name}"] = columns[source].copy()
        if self.keeps_arrays:
            return columns  # type: ignore[return-value]
        from rlpolicy.batch import as_tensors

        return as_tensors(columns)

    def state_dict(self) -> dict[str, Any]:
        """What it remembers of the unfinished episodes."""
        noise = self._exploration_state
        own = {"state": self.state, "prev_rewards": self.prev_rewards, "starts": self._starts, "noise": noise}
        return own if self.pool is None else own | {"versions": dict(self.pool.drawn)}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Go on with those episodes. Entries that are left out stay as they are."""
        own = self.state_dict() | dict(state)
        self.state = own["state"] and [np.asarray(part) for part in own["state"]]  # a checkpoint may hold tensors
        self.prev_rewards = None if own["prev_rewards"] is None else np.asarray(own["prev_rewards"])
        self._starts, self._exploration_state = own["starts"], own["noise"]
        if self.pool is not None:
            self.pool.drawn = dict(own["versions"])


def _zeroed(array: np.ndarray, rows: np.ndarray) -> np.ndarray:
    """A copy with zeros in the marked rows. The original may be a column of an earlier step."""
    array = array.copy()
    array[rows] = 0
    return array


class SamplerActor(Actor):
    """Leaves the choice to a `sampler`, which gives actions and perhaps their log-probabilities for a batch."""

    def __init__(
        self, *args: Any, sampler: Callable[[Batch, bool], tuple[Tensor, Tensor | None]], **kwargs: Any
    ) -> None:
        super().__init__(*args, **kwargs)
        self._sampler = sampler

    def follow(self, source: Any) -> None:
        super().follow(source)
        self._sampler = self.source.sample_actions  # type: ignore[attr-defined]

    def run_network(self, inputs: dict[str, Any]) -> tuple[np.ndarray, np.ndarray | None]:
        """The actions, and perhaps their log-probabilities."""
        actions, logp = self._call_hook(self._sampler, inputs, self.explore)
        return actions.numpy(), None if logp is None else logp.numpy()

    def act(self, obs: Any, mask: np.ndarray | None, trees: Sequence[Any] | None, noise: np.ndarray | None) -> Step:
        step: Step = {} if mask is None else {MASK: mask}
        self.recall(obs, step)
        columns = self.inputs if mask is None else self.inputs | {MASK: mask}
        step["actions"], logp = (self.pool or self.run_network)(columns)
        if logp is not None:
            step["action_logp"] = logp
        self._finish(step)
        return step
