"""What the DataModules do around a collector, until they do it themselves."""

from typing import Any

import numpy as np

from rlpolicy.collect.collector import ActorMapping, CollectorOptions
from rlpolicy.collect.multi_agent import MultiAgentCollector
from rlpolicy.collect.single_agent import SingleAgentCollector
from rlpolicy.envs.games import AgentEnvs
from rlpolicy.policy.mapping import PolicyGroup, PolicyMapping


class PolicyCollector:
    """A collector and the policy that it serves."""

    def __init__(self, envs: Any, policy: Any, options: CollectorOptions) -> None:
        self.policy, self._is_multi_agent = policy, isinstance(envs, AgentEnvs)
        lone = PolicyMapping([PolicyGroup("", policy, [])], [])
        self._mapping = policy.cast_agents(envs.roster) if self._is_multi_agent else lone
        actors = ActorMapping.of(self._mapping, envs.count, True, policy.possible_learners())
        kind: Any = MultiAgentCollector if self._is_multi_agent else SingleAgentCollector
        self.inner = kind(envs, actors, options)

    @property
    def follows_weights(self) -> bool:
        """As the collector's."""
        return self.inner.follows_weights

    def refresh(self) -> None:
        """Take up the current weights."""
        self.inner.sync()

    def collect(self, steps: int) -> Any:
        """Play and take."""
        self.refresh()
        self.play(steps, steps)
        return self.take()

    def play(self, steps: int, capacity: int) -> None:
        """As the collector's."""
        self.inner.play(steps, capacity, self.policy.timeline)

    def take(self) -> Any:
        """The batches, with stored observations, and the stats."""
        self.rollout = rollout = self.inner.take()
        learners = self.policy.current_learners()
        rollout.count_learners(learners, self.policy.learner_names())
        self.cut_off = {group.name: np.array(group.cut_off) for group in rollout.groups if group.cut_off}
        pairs = list(zip(self._mapping.parts, rollout.groups, strict=True))
        for part, group in pairs:
            part.policy.store_observations(group.batch, learns=part.name in learners)
            if not self._is_multi_agent:  # a run without masks clears it, as after a warm start
                part.policy.limited_by = group.mask_kind
            elif part.name in learners:
                part.policy.limited_by = group.mask_kind or part.policy.limited_by
        return [(part, group.batch) for part, group in pairs] if self._is_multi_agent else rollout.batch, rollout.stats
