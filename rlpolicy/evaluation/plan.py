"""What the two ways of playing, for one agent and for several, are given."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch

from rlpolicy.envs.episode_metrics import EpisodeMetrics
from rlpolicy.evaluation.scenarios import Scenario


@dataclass(frozen=True)
class Plan:
    """The settings of `evaluate`, checked.

    Attributes:
        one_by_one: Each scenario needs a reset of its own, even in a vector environment.
        cap: The most steps of an episode.
        generator: For the policy's exploration, which so leaves the environment's random numbers alone.
        tracker: A `Tracker` or an `AgentTracker`, if the steps are wanted.
    """

    scenarios: list[Scenario]
    one_by_one: bool
    explore: bool
    cap: int
    metrics: EpisodeMetrics
    generator: torch.Generator
    watch: Callable[[int, Any], None]
    tracker: Any
