"""`Envs` and `AgentEnvs` whose environments live in workers.

The workers only step and reset. All that is done with the results is done by the in-process code, in its order.
"""

from collections.abc import Callable, Collection, Sequence
from functools import partial
from typing import Any

import gymnasium as gym

from rlpolicy.envs.factory import EnvFactory
from rlpolicy.envs.games import DIFFERENT_COPIES, AgentEnvs, Turn
from rlpolicy.envs.group import Group
from rlpolicy.envs.vector import Narrow, PlainEnvs, StepArrays
from rlpolicy.envs.workers.options import WorkerOptions
from rlpolicy.envs.workers.pool import Pool
from rlpolicy.errors import ConfigError
from rlpolicy.spaces.agents import AgentSpaces


class _InWorkers(Group):
    pool: Pool

    def has_lost_episodes(self) -> bool:
        return any(slot.is_broken for slot in self.pool.slots)

    def built(self) -> list[Any]:
        raise ConfigError("The environments are in worker processes. Reach them with call, get_attr or set_attr.")

    def apply(self, function: Callable[..., Any], arguments: Sequence[Any] | None = None) -> list[Any]:
        return self.pool.apply(function, arguments)

    def on_restart(self, hook: Callable[[Group], Any]) -> None:
        self.pool.on_restart.append(hook)

    def notes(self) -> list[Any]:
        return self.pool.ask(lambda _: ("notes",))

    def take_notes(self, notes: Sequence[Any]) -> None:
        self.pool.ask(lambda own: ("take_notes", [notes[index] for index in own]))

    def close(self) -> None:
        self.pool.close()


class _StandIn(gym.Env[Any, Any]):
    """Gives what its environment has already done in a worker. It is that environment's `RewardTap` too."""

    def __init__(self, pool: Pool, index: int) -> None:
        self._slot = pool.slots[index]
        self.observation_space, self.action_space, self.is_tapped = pool.descriptions[index]

    def reset(self, **how: Any) -> Any:
        return self._slot.take()

    def step(self, action: Any) -> Any:
        if not self._slot.is_broken:
            return self._slot.take()
        obs, info = self._slot.take()
        return obs, 0.0, False, False, info

    def take(self) -> Any:
        paid, self._slot.paid = self._slot.paid, 0.0
        return paid


class WorkerEnvs(_InWorkers, PlainEnvs):
    """Ordinary environments in workers."""

    def __init__(self, pool: Pool, narrow: Narrow) -> None:
        self.pool, self._stand_ins = pool, [_StandIn(pool, index) for index in range(len(pool.slots))]
        PlainEnvs.__init__(self, self._stand_ins, narrow)

    def _inspect(self, envs: Sequence[Any]) -> None:
        self._taps = [env for env in envs if env.is_tapped]

    def read_masks_from(self, name: str) -> None:
        if (order := ("read_masks_from", name)) not in self.pool.standing_orders:
            self.pool.ask(lambda _: order)
            self.pool.standing_orders.append(order)
        self._mask_readers = [partial(self.pool.extra, index) for index in range(self.count)]

    def reset(self, seeds: Sequence[int], **how: Any) -> Any:
        self.pool.reset(dict(enumerate(seeds)), how)
        return super().reset(seeds, **how)

    def step(
        self, actions: Any, out: StepArrays, t: int, restart: bool = True, on_end: Any = None, metrics: Any = None
    ) -> None:
        metrics = metrics or self.metrics
        is_watched = metrics is not None or self.envs is not self._stand_ins
        broken = self.pool.step(self.actions.split(actions), restart, None if is_watched else self.info_keys)
        super().step(actions, out, t, restart, on_end, metrics)
        for index in broken:
            out.valid[t, index] = False
            out.broken.append((t, index))
            if metrics is not None:
                metrics.forget(index)


class WorkerAgentEnvs(_InWorkers, AgentEnvs):
    """PettingZoo environments in workers, each of which has an `AgentEnvs` of its own."""

    def __init__(self, pool: Pool) -> None:
        self.pool, self.count, self.roster = pool, len(pool.slots), pool.descriptions[0]
        if any(roster != self.roster for roster in pool.descriptions):
            raise ConfigError(DIFFERENT_COPIES)

    def probe_state(self) -> Any:
        return self.pool.ask(lambda own: ("games", "probe_state") if 0 in own else None)[0]

    def keep_views(self) -> None:
        self.pool.ask(lambda _: ("games", "keep_views"))
        self.pool.standing_orders.append(("games", "keep_views"))

    def send(self, actions: Sequence[dict[Any, Any]], restart: bool) -> Collection[int]:
        return self.pool.step(actions, restart)

    def reset(self, index: int, seed: int | None = None, **how: Any) -> Turn:
        slot = self.pool.slots[index]
        if seed is not None or how or not slot.frames:  # else its worker has made this reset already
            self.pool.reset({index: seed}, how)
        return Turn(*slot.take())

    def step(self, index: int, actions: dict[Any, Any]) -> Turn:
        return Turn(*self.pool.slots[index].take())

    def state(self, index: int) -> Any:
        return self.pool.extra(index)


def open_in_workers(recipe: EnvFactory, count: int, narrow: Narrow, options: WorkerOptions) -> PlainEnvs | AgentEnvs:
    """`count` environments, none of which is ever built in this process."""
    if recipe.is_instance:
        raise ConfigError("Workers build their own environments. Pass an id, a class or a function, not a built one.")
    pool = Pool(recipe, count, narrow, options)
    try:
        return WorkerAgentEnvs(pool) if isinstance(pool.descriptions[0], AgentSpaces) else WorkerEnvs(pool, narrow)
    except BaseException:
        pool.close()
        raise
