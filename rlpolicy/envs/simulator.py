"""A batched simulator whose observations are tensors, with one meaning of a step for every convention."""

import math
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import replace
from numbers import Real
from typing import Any, NamedTuple

import numpy as np
import torch
from gymnasium import spaces
from gymnasium.vector import AutoresetMode
from torch import Tensor
from torch.utils._pytree import tree_map

from rlpolicy.columns import MASK, map_leaves
from rlpolicy.distributions.masks import TREE_KEY, MaskFinder
from rlpolicy.envs import conventions
from rlpolicy.envs.attributes import layer_attribute
from rlpolicy.envs.group import EnvGroup, EnvHandle, LocalBackend
from rlpolicy.envs.snapshot import EnvSnapshot, NotRestored
from rlpolicy.envs.tensor_checks import TensorChecks
from rlpolicy.envs.vector import Narrow, row_of
from rlpolicy.errors import ConfigError, EnvError
from rlpolicy.spaces.agents import AgentSpaces
from rlpolicy.spaces.choose import codec_for

View = dict[str, Any]
"""What one agent has in every environment: `obs`, and `invalid_action_mask` if there is one."""


class Outcome(NamedTuple):
    """One step of every environment. The lists have an entry for each agent, and the flags are `[env]`.

    Attributes:
        views: What the next actions are chosen on. After an episode's end, that is the next one's start.
        arrivals: What the step led to. Where an episode has ended and `has_finals` is false, the views before it.
        rewards: `[env, agent]`.
        raw_rewards: The same, beneath any reward wrappers.
        valid: False for the filler step that follows an episode's end in next-step autoreset mode.
        has_finals: Whether the simulator gave the last observations of the episodes that ended.
        infos: The step's own, which the simulator may reuse.
    """

    views: list[View]
    arrivals: list[View]
    rewards: Tensor
    raw_rewards: Tensor
    terminateds: Tensor
    truncateds: Tensor
    valid: Tensor
    has_finals: bool
    infos: list[Any]


def where_rows(rows: Tensor, chosen: Any, others: Any) -> Any:
    """Trees of `[row, ...]` tensors as one: `chosen` in the rows that are marked, and `others` elsewhere."""
    return map_leaves(lambda a, b: torch.where(rows.view(-1, *[1] * (b.dim() - 1)), a.to(b.dtype), b), chosen, others)


class Simulator(EnvGroup):
    """All the environments of one simulator. `step` waits for the device only if resets are left to the caller.

    Args:
        env: The simulator, with its wrappers.
        first: Its observations, from `conventions.probe`.

    Attributes:
        agents: Their names; `[None]` if there is only one.
        agent_spaces: Their spaces, if there are several.
        codecs: For each agent, those of the observation that a policy sees and of the action.
        observations, actions: The codecs of the first agent.
        checks: It holds the faults in the values that the simulator has given.
        views, infos: Each agent's, from the latest reset or step.
        starts: How often `reset` has run. A collector sees by it that an evaluation has taken its episodes.
    """

    def __init__(self, env: Any, first: Any, narrow: Narrow) -> None:
        self._env, self._handle = env, EnvHandle(env)
        super().__init__(LocalBackend([self._handle]))
        self.count = int(layer_attribute(env, "num_envs"))
        self.device: torch.device = conventions.first_tensor(first).device  # type: ignore[union-attr]
        self._keys = conventions.agent_keys(env)
        self.agents: list[Any] = list(self._keys or [None])
        keys = [None] if self._keys is None else self._keys.values()
        declared = [conventions.spaces_of(env, first, key) for key in keys]
        self.codecs = [(codec_for(narrow(seen), "obs"), codec_for(acted, "actions")) for seen, acted in declared]
        self.observations, self.actions = self.codecs[0]
        self.agent_spaces: AgentSpaces | None = None
        if self._keys is not None:
            seen, acted = ({a: pair[i].space for a, pair in zip(self.agents, self.codecs, strict=True)} for i in (0, 1))
            self.agent_spaces = AgentSpaces(seen, acted)
        self._declared_mode = conventions.autoreset_mode(env)
        self._mode = self._declared_mode or AutoresetMode.SAME_STEP
        self._has_finite_horizon = conventions.has_finite_horizon(env)
        self._snapshot = EnvSnapshot(env, env)
        self.checks = TensorChecks(self.count, self.device)
        self.views: list[View] = []
        self.infos: list[Any] = []
        self.starts = 0
        self._finders: list[MaskFinder] = []
        self._everywhere = torch.ones(self.count, dtype=torch.bool, device=self.device)
        self._live = self._everywhere  # the environments whose next action counts
        self._ends_in_a_row = torch.zeros(self.count, dtype=torch.int64, device=self.device)
        self._logs: dict[str, list[Any]] = defaultdict(list)

    def find_state(self) -> None:
        """Set `agent_spaces.state`. The global state is all the agents' observations."""
        assert self.agent_spaces is not None
        self.agent_spaces = replace(self.agent_spaces, state=spaces.Tuple(self.agent_spaces.observations.values()))

    # Resetting.

    @torch.inference_mode(False)  # or the simulator's new tensors could never again be changed in place
    @torch.no_grad()
    def reset(self, seeds: Sequence[int], finders: Sequence[MaskFinder], **how: Any) -> Tensor:
        """Start new episodes where the simulator can, and set `views`. `finders` look for each agent's masks.

        Returns:
            For each environment, whether its episode is new and has all of its time before it.
        """
        self.starts += 1
        self.checks = TensorChecks(self.count, self.device)
        self.views, self._finders, self._live = [], list(finders), self._everywhere
        self._ends_in_a_row = torch.zeros_like(self._ends_in_a_row)
        self._logs.clear()
        obs, info = conventions.observation_and_info(conventions.start(self._env, list(seeds), **how))
        self.views, self.infos = self._read(obs, info, self._live), self._infos(info)
        for finder, view, own in zip(finders, self.views, self.infos, strict=True):
            _refuse_unread_masks(finder, view, own)
        # Many of Isaac Lab's tasks give their episodes random ages when all are reset together.
        if isinstance(clock := layer_attribute(self._env, "episode_length_buf"), Tensor):
            return (clock == 0).to(self.device)
        return self._everywhere if hasattr(self._env, "reset") else ~self._everywhere

    @torch.inference_mode(False)
    def stagger(self, seed: int) -> Tensor:
        """Give the episodes random ages where the simulator allows it, so that they do not all time out together.

        Returns:
            For each environment, the length from which its episode may have been cut short by that.
        """
        clock, limit = (layer_attribute(self._env, name) for name in ("episode_length_buf", "max_episode_length"))
        longest = torch.as_tensor(math.inf if limit is None else limit).cpu()  # one for all, or one for each
        if not isinstance(clock, Tensor) or not ((longest > 1) & longest.isfinite()).all():
            return torch.full((self.count,), math.inf, device=self.device)
        longest, generator = longest.long(), torch.Generator().manual_seed(seed)
        ages = torch.randint(int(longest.max()), (self.count,), generator=generator) % longest
        clock.copy_(ages)
        # Some simulators time out a step before `max_episode_length`.
        return torch.where(ages > 0, longest - 1.0 - ages, math.inf).to(self.device)

    # Stepping.

    @torch.inference_mode(False)
    @torch.no_grad()
    def step(self, actions: Sequence[Any]) -> Outcome:
        """Step every environment with each agent's actions, and reset those whose episode ends."""
        self.checks.step += 1
        obs, rewards, terminateds, truncateds, info = self._unpacked(self._handle.step(self._joined(actions)))
        valid = self._live
        if self._mode is AutoresetMode.NEXT_STEP:
            if "final_obs" in info or "final_observation" in info:
                raise EnvError("the simulator resets in the same step, so set its metadata['autoreset_mode']")
            terminateds, truncateds = terminateds & valid, truncateds & valid
        ended = terminateds | truncateds
        self._note_logs(info)
        infos, has_finals = self._infos(info), True
        if self._mode is AutoresetMode.SAME_STEP:
            views = self._read(obs, info, valid)
            finals = self._finals(info, ended)
            has_finals = finals is not None
            arrivals = _merged(ended, self.views if finals is None else finals, views)
            self._refuse_missing_resets(truncateds if self._declared_mode else ended)
        else:
            views = arrivals = self._read(obs, info, ~ended)
        raw_rewards = rewards = self._rewards(rewards, valid)
        if (beneath := self._handle.raw_reward) is not None:
            raw_rewards = self._rewards(torch.as_tensor(beneath, device=self.device), valid)
        if self._mode is AutoresetMode.NEXT_STEP:
            self._live = ~ended
        elif self._mode is AutoresetMode.DISABLED and ended.any():
            infos = copy_tensors(infos)
            obs, info = conventions.observation_and_info(conventions.reset_some(self._env, ended))
            self._note_logs(info)
            views = _merged(ended, self._read(obs, info, ended), views)
        self.views, self.infos = views, self._infos(info)
        if self._has_finite_horizon:
            terminateds, truncateds = ended, torch.zeros_like(ended)
        return Outcome(views, arrivals, rewards, raw_rewards, terminateds, truncateds, valid, has_finals, infos)

    def _joined(self, actions: Sequence[Any]) -> Any:
        if self._keys is None:
            return actions[0]
        is_list = self._keys[self.agents[0]] == 0
        return list(actions) if is_list else dict(zip(self.agents, actions, strict=True))

    def _by_agent(self, name: str, value: Any) -> list[Any]:
        try:
            return [value] if self._keys is None else [value[key] for key in self._keys.values()]
        except (KeyError, IndexError, TypeError):
            raise EnvError(f"{name} must have an entry for each agent, but they are {value!r:.80}") from None

    def _infos(self, info: Any) -> list[Any]:
        """Each agent's info. The agents may also share one."""
        is_shared = isinstance(info, Mapping) and self.agents[0] not in info
        return [info] * len(self.agents) if is_shared else self._by_agent("the infos", info)

    def _whose(self, agent: Any) -> str:
        return "the" if agent is None else f"{agent}'s"

    def _unpacked(self, result: Any) -> tuple[Any, Any, Tensor, Tensor, Any]:
        """Either form of a step's result as `(obs, rewards, terminateds, truncateds, info)`."""
        if not isinstance(result, tuple | list) or len(result) not in (4, 5):
            raise EnvError(
                "step() must return (obs, rewards, terminated, truncated, info) or (obs, rewards, dones, extras), "
                f"but it returned {result!r:.120}"
            )
        obs, rewards, *flags, info = result
        info = {} if info is None else info
        if not isinstance(info, Mapping) and self._keys is None:
            raise EnvError(f"the last value that step() returns must be a dict, but it is {info!r:.80}")
        if len(flags) == 2:
            return (
                obs,
                rewards,
                self.checks.flags("terminated", flags[0]),
                self.checks.flags("truncated", flags[1]),
                info,
            )
        dones = self.checks.flags("dones", flags[0])
        if isinstance(info, Mapping) and "time_outs" in info:
            time_outs = self.checks.flags("extras['time_outs']", info["time_outs"])
        else:
            time_outs = conventions.own_time_outs(self._env, dones)
        return obs, rewards, dones & ~time_outs, dones & time_outs, info

    def _rewards(self, raw: Any, valid: Tensor) -> Tensor:
        each = []
        for agent, own in zip(self.agents, self._by_agent("the rewards", raw), strict=True):
            name = f"{self._whose(agent)} reward (rewards)"
            if getattr(own, "dtype", None) == torch.bool:
                raise EnvError(f"{name} has the dtype torch.bool; check the order of what step() returns")
            each.append(self.checks.number(name, own))
        return torch.stack(each, 1) * valid.unsqueeze(1)

    def _read(self, obs: Any, info: Any, acting: Tensor, ended: Tensor | None = None) -> list[View]:
        """Each agent's view. With `ended`, these are the last observations of the episodes that it marks."""
        views = []
        parts = zip(self.agents, self._by_agent("the observations", obs), self._infos(info), strict=True)
        for index, (agent, raw, own_info) in enumerate(parts):
            whose, finder = self._whose(agent) + ("" if ended is None else " final"), self._finders[index]
            view = {"obs": self.checks.observation(self.codecs[index][0], raw, whose, ended)}
            mask = finder.find(raw, own_info)
            if mask is None and ended is None and any(finder.columns):
                mask = self._mask_attribute(finder, agent)
            had_mask = MASK in self.views[index] if self.views else mask is not None
            if mask is not None and had_mask:
                view[MASK] = self.checks.mask(f"{whose} action mask", mask, finder.columns, acting)
            elif had_mask and ended is not None:
                view[MASK] = torch.ones_like(self.views[index][MASK])
            elif had_mask or mask is not None:
                raise EnvError(f"{whose} action mask must come with every reset and step, or with none")
            views.append(view)
        return views

    def _mask_attribute(self, finder: MaskFinder, agent: Any) -> Any:
        for name in finder.attributes:
            if not isinstance(value := layer_attribute(self._env, name), bool | None):
                masks = self._by_agent(f"the masks in {name}", value() if callable(value) else value)
                return masks[self.agents.index(agent)]
        return None

    def _finals(self, info: Any, ended: Tensor) -> list[View] | None:
        """The last observations that a step gives beside those of its resets. Only the rows that `ended` count."""
        finals = info.get("final_obs", info.get("final_observation")) if isinstance(info, Mapping) else None
        if finals is None:
            return None
        if self._keys is None and isinstance(finals, list | np.ndarray):  # Gymnasium's: one for each environment
            each, finals = finals, map_leaves(torch.clone, self.views[0]["obs"])
            for env in ended.nonzero()[:, 0].tolist():
                _write_row(self.observations, finals, env, each[env])
        return self._read(finals, info.get("final_info") or {}, ~self._everywhere, ended)

    def _refuse_missing_resets(self, ended: Tensor) -> None:
        """One that was taken to reset itself, but does not, goes on ending once it has begun to."""
        # 1: it has had a step without an end. Above that: one more for each end in a row since.
        before = self._ends_in_a_row
        self._ends_in_a_row = torch.where(ended, before + (before > 0), 1)
        fault = (
            "has ended eight steps in a row, as if step() does not reset it; set the simulator's auto_reset to False "
            "to be asked for resets, or to True if its episodes can be that short"
        )
        self.checks.refuse("the episode", fault, self._ends_in_a_row > 8)

    # What the simulator reports of itself.

    def _note_logs(self, info: Any) -> None:
        if not isinstance(info, Mapping):
            return
        is_rsl_rl = hasattr(self._env, "get_observations")  # whose examples also say `episode`
        logs = info.get("log", info.get("episode") if is_rsl_rl else None)
        for key, value in logs.items() if isinstance(logs, Mapping) else ():
            if isinstance(value, Tensor):
                self._logs[key].append(value.float().mean())
            elif isinstance(value, Real):
                self._logs[key].append(float(value))

    def take_logs(self) -> dict[str, list[float]]:
        """Each key of `extras["log"]`, with its finite value at each step since the last call."""
        logs, self._logs = self._logs, defaultdict(list)
        lists = {}
        for key, values in logs.items():
            tensors = [value for value in values if isinstance(value, Tensor) and value.device == self.device]
            numbers = torch.stack(tensors).tolist() if len(tensors) == len(values) else map(float, values)
            if finite := list(filter(math.isfinite, numbers)):
                lists[key] = finite
        return lists

    # Saving, and lending.

    def start_snapshots(self) -> None:
        """Nothing is recorded, because so many episodes cannot be played again."""

    def state_dict(self) -> dict[str, Any]:
        if not self._snapshot.saves_itself:
            raise NotRestored(f"{type(self._env).__name__} is a simulator with no state_dict and load_state_dict")
        own = tree_map(Tensor.cpu, {"views": self.views, "live": self._live, "timed_out": self._ends_in_a_row})
        return {"environments": [self._snapshot.state_dict()], "simulator": own | {"step": self.checks.step}}

    @torch.inference_mode(False)
    def load_state_dict(self, state: Mapping[str, Any]) -> str | None:
        differing = self._snapshot.load_state_dict(state["environments"][0])
        own = state["simulator"]
        self.views, self._live, self._ends_in_a_row = tree_map(
            lambda tensor: tensor.to(self.device), (own["views"], own["live"], own["timed_out"])
        )
        self.checks.step = own["step"]
        return differing

    @contextmanager
    def borrowed(self) -> Iterator[None]:
        """For an evaluation in the training simulator. One that has `state_dict` is put back as it was."""
        self.checks.raise_first()
        state = self.state_dict() if self._snapshot.saves_itself and self.starts else None
        finders, starts = self._finders, self.starts
        try:
            yield
        finally:
            if state is not None and "problem" not in state["environments"][0]:
                self.checks = TensorChecks(self.count, self.device)
                self.load_state_dict(state)
                self._logs.clear()
                self._finders, self.starts = finders, starts

    def close(self) -> None:
        if hasattr(self._env, "close"):
            self._env.close()


def _merged(rows: Tensor, chosen: list[View], others: list[View]) -> list[View]:
    return [where_rows(rows, *pair) for pair in zip(chosen, others, strict=True)]


def copy_tensors(value: Any) -> Any:
    """`value` with containers and tensors of its own."""
    if isinstance(value, Mapping):
        return {key: copy_tensors(part) for key, part in value.items()}
    if isinstance(value, list):
        return list(map(copy_tensors, value))
    return value.clone() if isinstance(value, Tensor) else value


def on_host(value: Any) -> Any:
    """`value` with numpy arrays in place of its tensors. It waits for the device."""
    if isinstance(value, Mapping):
        return {key: on_host(part) for key, part in value.items()}
    if type(value) in (list, tuple):
        return type(value)(map(on_host, value))
    return value.numpy(force=True) if isinstance(value, Tensor) else value


def _write_row(codec: Any, batch: Any, env: int, raw: Any) -> None:
    if codec.kind == "nested":
        for key, child in codec.children.items():
            _write_row(child, batch[key], env, codec.part(raw, key))
    else:
        batch[env] = torch.as_tensor(codec.check(on_host(raw)))


def _refuse_unread_masks(finder: MaskFinder, view: View, info: Any) -> None:
    if TREE_KEY in info:
        raise ConfigError(f"Action trees (info[{TREE_KEY!r}]) do not work with a tensor simulator. Give a flat mask.")
    if MASK in view:
        return
    if finder.mask_key:
        raise ConfigError(
            f"mask_key is {finder.mask_key!r}, but after reset() neither the observation, nor info, nor an attribute "
            "of the simulator has that name."
        )
    if finder.has_doubts:
        finder.refuse_doubtful(obs=row_of(on_host(view["obs"]), 0), info=row_of(on_host(info), 0))
