"""The episodes to play: each a seed, and perhaps options for the environment's reset."""

import copy
import random
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch

from rlpolicy.arguments import count
from rlpolicy.envs.seeding import ENV_SEED_LIMIT, Stream, derive_seed
from rlpolicy.errors import ConfigError, did_you_mean

Scenarios = Sequence[int | Mapping[str, Any]]
"""Each is a seed, or a mapping with any of `seed`, `options` and `name`."""

_KEYS = ("seed", "options", "name")
_DEFAULT_EPISODES = 10


@dataclass(frozen=True)
class Scenario:
    """An episode starts with `env.reset(seed=seed, options=options)`. The `name` is for reports.

    Its `repr` goes into a hash that `best.ckpt` stores, so the class and its fields must keep their names.
    """

    seed: int
    options: Mapping[str, Any] | None = None
    name: str | None = None

    def begin(self) -> dict[str, Any]:
        """Seed the global generators, and return the arguments of `reset` other than the seed.

        Some environments draw from the global generators. Seeding them makes an episode independent of how the
        earlier ones were played, so that two players meet the same one.
        """
        shared_seed = derive_seed(self.seed, Stream.EVALUATION)
        random.seed(shared_seed)
        np.random.seed(shared_seed)
        torch.default_generator.manual_seed(shared_seed)
        if torch.cuda.is_initialized():
            torch.cuda.manual_seed_all(shared_seed)
        return {} if self.options is None else {"options": copy.deepcopy(self.options)}

    def title(self, number: int) -> str:
        """What messages call this scenario, which is at index `number`."""
        return f"episode {number + 1}" + (f" ({self.name})" if self.name else "")


def planned(scenarios: Scenarios | None, episodes: int | None, seed: int) -> list[Scenario]:
    """The given scenarios, or else `episodes` of them. One without a seed gets it from `seed` and its place."""
    seed, episodes = count("seed", seed, 0), None if episodes is None else count("episodes", episodes)
    if scenarios is None:
        return [Scenario(_episode_seed(seed, index)) for index in range(episodes or _DEFAULT_EPISODES)]
    if not isinstance(scenarios, list | tuple | range | np.ndarray) or not len(scenarios):
        raise ConfigError(
            f"scenarios must be a list such as [1, 2] or [{{seed: 1, options: {{demand: 5}}}}], but it is "
            f"{scenarios!r:.100}."
        )
    if episodes not in (None, len(scenarios)):
        raise ConfigError(f"Each of the {len(scenarios):,} scenarios is played once. Leave out episodes={episodes}.")
    return [_scenario(entry, index, seed) for index, entry in enumerate(scenarios)]


def _episode_seed(seed: int, index: int) -> int:
    return derive_seed(seed, Stream.EVALUATION, index) % ENV_SEED_LIMIT


def _scenario(entry: Any, index: int, seed: int) -> Scenario:
    where = f"scenario {index + 1}"
    fields = entry if isinstance(entry, Mapping) else {"seed": count(f"The seed of {where}", entry, 0)}
    if unknown := [key for key in fields if key not in _KEYS]:
        raise ConfigError(
            f"The key {unknown[0]!r:.60} of {where} is none of seed, options and name."
            f"{did_you_mean(unknown[0], _KEYS)} What reset() should get goes under options."
        )
    own_seed, options, name = map(fields.get, _KEYS)
    if not isinstance(options, Mapping | None):
        raise ConfigError(f"The options of {where} must be names with values, but they are {options!r:.80}.")
    if own_seed is None:
        own_seed = _episode_seed(seed, index)
    return Scenario(count(f"The seed of {where}", own_seed, 0), options, None if name is None else str(name))
