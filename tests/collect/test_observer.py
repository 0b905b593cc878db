import gymnasium as gym
import numpy as np
import pytest
from gymnasium.vector import AutoresetMode

import rlpolicy as rp
from tests.games import Timetable
from tests.toys import SILENT, Counter


class Events:
    """What an observer is told, with each observation reduced to its first number."""

    def __init__(self):
        self.seen = []

    def on_reset(self, env, observations, elapsed):
        self.seen.append(("reset", self.firsts(observations), elapsed))

    def on_action(self, env, agent, policy, action, columns):
        assert np.exp(columns["action_logp"]) == pytest.approx(0.5, abs=0.1)
        self.seen.append(("action", agent, policy))

    def on_step(self, env, observations, rewards, ends):
        ends = {agent: (int(end.obs[0]), end.terminated, end.truncated) for agent, end in ends.items()}
        self.seen.append(("step", self.firsts(observations), dict(rewards), ends))

    def on_episode_end(self, env):
        self.seen.append(("end",))

    @staticmethod
    def firsts(observations):
        return {agent: int(obs[0]) for agent, obs in observations.items()}


def observed(policy, env, steps, total_steps=1, ckpt_path=None, **env_kwargs):
    events, data = Events(), rp.RolloutDataModule(env, 1, steps, epochs=1, env_kwargs=env_kwargs)
    data.add_observer(events)
    trainer = rp.Trainer(total_steps, strategy="stock", **SILENT)
    trainer.fit(policy, data, ckpt_path=ckpt_path)
    return events.seen, trainer


@pytest.mark.parametrize("mode", [None, *AutoresetMode])
def test_one_agents_events_are_the_same_in_every_autoreset_mode(mode):
    def make():
        if mode is None:
            return Counter(2, terminate=False)
        # Gymnasium resets before it hands over the last observation, so that must not be in a reused buffer.
        env = gym.wrappers.TransformObservation(Counter(2, terminate=False), np.copy, None)
        return gym.vector.SyncVectorEnv([lambda: env], copy=False, autoreset_mode=mode)

    seen, _ = observed(rp.PPO(), make, 4 if mode is AutoresetMode.NEXT_STEP else 3)
    start = [("reset", {None: 0}, 0), ("action", None, ""), ("step", {None: 1}, {None: 1}, {})]
    assert seen == [*start, ("action", None, ""), ("step", {}, {None: 1}, {None: (2, False, True)}), ("end",), *start]


def test_several_agents_events_name_who_acts_and_who_ends():
    policy = rp.MultiAgent({"first": "PPO", "second": "random"}, {"a": "first", "b": "second"})
    seen, _ = observed(policy, Timetable, 2, turns={"a": [0], "b": [0, 1]})
    assert seen == [
        ("reset", {"a": 0, "b": 0}, 0),
        ("action", "a", "first"),
        ("action", "b", "second"),
        ("step", {"b": 1}, {"a": 1, "b": 1}, {"a": (1, True, False)}),
        ("action", "b", "second"),
        ("step", {}, {"b": 10}, {"b": (2, False, True)}),
        ("end",),
        ("reset", {"a": 0, "b": 0}, 0),
    ]


@pytest.mark.parametrize(("env", "shown"), [(Counter, {None: 2}), (Timetable, {"a": 2, "b": 2})])
def test_a_resumed_episode_begins_with_the_steps_that_it_has_taken(env, shown):
    _, trainer = observed(rp.PPO(), env, 2)
    trainer.save_checkpoint("a.ckpt")
    seen, _ = observed(rp.PPO(), env, 2, total_steps=4, ckpt_path="a.ckpt")
    first_action = [event[0] for event in seen].index("action")
    assert seen[first_action - 1] == ("reset", shown, 2)
