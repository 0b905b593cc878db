"""The tensor collector against the numpy one, and against answers worked out on paper."""

import copy
from functools import partial
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from gymnasium import spaces
from gymnasium.vector import AutoresetMode
from pettingzoo import ParallelEnv
from torch.utils._pytree import tree_leaves, tree_map

import rlpolicy as rp
from rlpolicy.batch import MASK
from rlpolicy.collect.collector import ActorMapping, CollectorOptions
from rlpolicy.collect.multi_agent import MultiAgentCollector
from rlpolicy.collect.single_agent import SingleAgentCollector
from rlpolicy.collect.tensor import TensorCollector
from rlpolicy.envs.factory import EnvFactory
from rlpolicy.envs.opening import group_of, open_envs
from rlpolicy.errors import EnvError, NonFiniteError
from rlpolicy.networks.normalizers import Moments
from rlpolicy.policy.mapping import PolicyGroup, PolicyMapping
from rlpolicy.policy.tensor_actor import TensorActor
from tests import simulators as sims

STEPS = 16
WITH_FINALS = [
    *(sims.IsaacLab3, sims.Mjlab, sims.ManiSkill, sims.ManiSkillVector, sims.RslRlWithFinals, sims.FinalsByEnvironment),
    partial(sims.numpy_to_torch, AutoresetMode.DISABLED),
]
HISTORY = {"memory": "lstm", "memory_size": 3, "use_prev_action": True, "use_prev_reward": True, "frame_stack": 2}


def keep(space):
    return space


def collector_for(envs, policy, **options):
    if getattr(envs, "agent_spaces", None) is None:
        policy.set_spaces(envs.observations.space, envs.actions.space)
        mapping = PolicyMapping([PolicyGroup("", policy, [])], [])
        kind = SingleAgentCollector
    else:
        envs.find_state()
        mapping, kind = policy.map_agents(envs.agent_spaces), MultiAgentCollector
    if hasattr(envs, "checks"):
        policy.to(envs.device)
        actors = ActorMapping.of(mapping, envs.count, True, actor_class=TensorActor)
        return TensorCollector(envs, actors, CollectorOptions(0, **options))
    return kind(envs, ActorMapping.of(mapping, envs.count, True), CollectorOptions(0, **options))


def tensor_collector(sim, policy=None, **options):
    envs = open_envs(EnvFactory(sim, None, None), None, 1, "auto", keep)
    return collector_for(envs, policy or steady(), **options)


def collect(collector, steps=STEPS):
    with torch.no_grad():
        return collector.collect(steps)


def steady(kind=rp.PPO, **options):
    """A policy with next to no noise, so that both paths take the same actions."""
    return kind(log_std_init=-20, hidden_sizes=[4], **options)


def lively(policy):
    for name, weight in policy.named_parameters():
        if name.endswith("weight"):
            weight.data.normal_(0, weight.shape[-1] ** -0.5)


def both_rollouts(make, policy=None, **options):
    sim, policy = make(), policy or steady()
    ours = tensor_collector(sim, policy, **options)
    lively(policy)
    ages = sim.t.tolist() if hasattr(sim, "t") else [0] * 4
    theirs = collector_for(group_of([sims.Walk(*pair) for pair in enumerate(ages)], keep), policy, **options)
    return [(collect(ours), collect(theirs)) for _ in range(2)]


def assert_same(ours, theirs, where=..., but=()):
    assert set(ours) == set(theirs)
    for name in set(ours) - {"action_logp", *but}:
        own, other = (tree_map(lambda column: column[where], batch[name]) for batch in (ours, theirs))
        torch.testing.assert_close(own, other, atol=1e-5, rtol=1e-5, msg=lambda text, name=name: f"{name}: {text}")


@pytest.mark.parametrize("make", WITH_FINALS)
@pytest.mark.parametrize("options", [{}, HISTORY], ids=["plain", "history"])
def test_each_convention_gives_the_numpy_paths_transitions(make, options):
    pairs = both_rollouts(make, steady(**options))
    for ours, theirs in pairs:
        assert_same(ours.batch, theirs.batch)
    ours, theirs = pairs[1]  # a first episode that staggering cut short is not counted
    assert ours.stats.lengths == theirs.stats.lengths
    assert ours.stats.returns == pytest.approx(theirs.stats.returns, abs=1e-4)
    assert any(pair[0].batch["terminateds"].any() for pair in pairs)
    assert any(pair[0].batch["truncateds"].any() for pair in pairs)


def test_next_step_resets_give_the_same_transitions_around_their_filler_steps():
    (ours, theirs), _ = both_rollouts(partial(sims.numpy_to_torch, AutoresetMode.NEXT_STEP), steady(**HISTORY))
    valid = ours.batch["valid"]
    assert ours.stats.env_steps == valid.sum() < valid.numel()
    for env in range(4):
        real = ours.batch.map(lambda column, env=env: column[valid[:, env], env])
        assert_same(real, theirs.batch.map(lambda column, env=env: column[: valid[:, env].sum(), env]))


@pytest.mark.parametrize("make", [sims.IsaacLab2, sims.RslRl])
def test_without_a_final_observation_the_one_before_the_step_stands_in(make):
    for ours, theirs in both_rollouts(make):
        ended = theirs.batch["terminateds"] | theirs.batch["truncateds"]
        assert_same(ours.batch, theirs.batch, but=["new_obs"])
        assert_same(ours.batch, theirs.batch, ~ended)
        assert torch.equal(ours.batch["new_obs"]["position"][ended], ours.batch["obs"]["position"][ended])


def test_replay_leaves_out_a_time_out_that_has_no_final_observation():
    for ours, theirs in both_rollouts(sims.IsaacLab2, for_replay=True):
        late, fell = theirs.batch["truncateds"], theirs.batch["terminateds"]
        assert torch.equal(ours.batch["valid"], ~late)
        assert torch.equal(ours.batch["truncateds"][:-1], late[1:] & ~fell[:-1] & ~late[:-1])
        assert ours.groups[0].cut_off == late[0].nonzero()[:, 0].tolist()
        assert ours.stats.env_steps == STEPS * 4


class Pair(ParallelEnv):
    possible_agents = ("right", "left")

    def __init__(self, index):
        self.walk = sims.Walk(index)

    def observation_space(self, agent):
        return sims.SEEN["position"]

    def action_space(self, agent):
        return sims.ACTIONS

    def reset(self, seed=None, options=None):
        self.agents, obs = list(self.possible_agents), self.walk.reset(seed=seed)[0]["position"]
        return {"right": obs, "left": -obs}, {}

    def step(self, actions):
        obs, reward, *flags, _ = self.walk.step(actions["right"] - actions["left"] / 2)
        self.agents = [] if any(flags) else self.agents
        flags = [dict.fromkeys(self.possible_agents, flag) for flag in flags]
        return {"right": obs["position"], "left": -obs["position"]}, {"right": reward, "left": -2 * reward}, *flags, {}


def rotating():
    members = {"a": steady(), "b": steady(memory="gru")}
    return rp.MultiAgent(members, [{"right": "a", "left": "b"}, {"right": "b", "left": "a"}])


@pytest.mark.parametrize("form", [{}, {"dict_spaces": True, "terminated_truncated": True}])
@pytest.mark.parametrize("make_policy", [steady, partial(steady, rp.MAPPO, memory="gru"), rotating])
def test_several_agents_give_the_numpy_paths_transitions(form, make_policy):
    policy = make_policy()
    ours = tensor_collector(sims.Vmas(**form), policy)
    lively(policy)
    theirs = collector_for(group_of([Pair(index) for index in range(4)], keep), policy)
    for _ in range(2):
        own, other = collect(ours), collect(theirs)
        for name, batch in own.batches.items():
            valid = [each["valid"].T for each in (batch, other.batches[name])]
            rows = [
                each.map(lambda column, mine=mine: column.transpose(0, 1)[mine])
                for each, mine in zip((batch, other.batches[name]), valid, strict=True)
            ]
            assert_same(*rows)
        assert own.stats.agent_steps == other.stats.agent_steps
        assert own.stats.series.keys() == other.stats.series.keys()
        for tag, values in own.stats.series.items():
            assert values == pytest.approx(other.stats.series[tag], abs=1e-4)


def test_first_episodes_are_staggered_and_those_cut_short_are_not_counted():
    sim = sims.IsaacLab2(num_envs=200)
    sim.move = lambda actions, move=sim.move: move(actions * 0 - 0.5)  # nobody moves, so all time out
    rollout = collect(tensor_collector(sim), 10)
    assert (rollout.batch["truncateds"].sum(1) > 20).all()
    assert set(rollout.stats.lengths) == {sims.LIMIT}


def test_each_environment_may_have_its_own_time_limit():
    sim = sims.RslRl(num_envs=200)
    sim.max_episode_length = torch.tensor([2, 5]).repeat(100)
    tensor_collector(sim)
    assert [set(sim.t[start::2].tolist()) for start in (0, 1)] == [{0, 1}, {0, 1, 2, 3, 4}]


def test_a_finite_horizon_is_not_bootstrapped_past():
    finite, policy = sims.IsaacLab3(), steady()
    finite.cfg = SimpleNamespace(is_finite_horizon=True)
    ours, usual = (collect(tensor_collector(sim, policy)).batch for sim in (finite, sims.IsaacLab3()))
    assert usual["truncateds"].any()
    assert not ours["truncateds"].any()
    assert torch.equal(ours["terminateds"], usual["terminateds"] | usual["truncateds"])


def test_ranks_differ_in_a_simulator_that_draws_from_torchs_own_generator():
    class Random(sims.Constant):
        def reset(self):
            return torch.rand(self.num_envs, 1)

    def first_observations(rank):
        torch.manual_seed(0)
        return tuple(tensor_collector(Random(False), stream=(rank, 0)).envs.views[0]["obs"][:, 0].tolist())

    assert len(set(map(first_observations, [0, 1, 2, 1]))) == 3


def test_logs_episode_metrics_and_last_infos():
    rollout = collect(tensor_collector(sims.IsaacLab2(), episode_metrics={"log.level": "mean"}))
    assert rollout.stats.series["simulator/Reward/height"] == [3] * STEPS
    assert set(rollout.stats.series["episode/log.level"]) == set(rollout.stats.series["simulator/level"]) == {0.5}

    options = {"episode_metrics": {"x": "sum"}, "report_episodes": True}
    rollout = collect(tensor_collector(sims.ManiSkillVector(), **options))
    assert rollout.stats.series["episode/x"] == pytest.approx(rollout.stats.returns)  # x is the reward
    assert [episode.info["success"] for episode in rollout.episodes] == [e.terminated for e in rollout.episodes]


EXPLORERS = [
    (sims.Doors, partial(rp.PPO, memory="gru")),
    (sims.Doors, partial(rp.PPO, exploration="random")),
    (sims.Doors, partial(rp.DQN, exploration={"type": "epsilon_greedy", "epsilon": 0.4, "per_env": True})),
    (sims.Doors, partial(rp.DQN, exploration={"epsilon": 0.7, "repeat": 0.6})),
    (sims.Doors, partial(rp.DQN, exploration={"type": "soft_q", "temperature": 0.3})),
    *(
        (partial(sims.Constant, True), partial(kind, exploration=exploration))
        for kind, exploration in [(rp.SAC, "stochastic"), (rp.SAC, "random"), (rp.TD3, "gaussian_noise")]
    ),
    (partial(sims.Constant, True), partial(rp.TD3, exploration="ornstein_uhlenbeck")),
    (partial(sims.Constant, False), partial(rp.PPO, exploration="parameter_noise", **HISTORY)),
    (
        partial(sims.Constant, True, actions=spaces.Dict(a=spaces.MultiDiscrete([2, 3]), b=spaces.Box(0, 4, (2,)))),
        rp.PPO,
    ),
]


@pytest.mark.parametrize(("make", "make_policy"), EXPLORERS)
def test_actions_and_their_probabilities_are_distributed_as_the_numpy_actors(make, make_policy):
    policy = make_policy()
    collector = tensor_collector(make(num_envs=6000), policy)
    lively(policy)
    policy.move_exploration()
    batch, actor = collect(collector, 2).batch, policy.new_actor(explore=True)
    for t in range(2):
        obs, mask = (tree_map(lambda x, t=t: x if x is None else x[t].numpy(), batch.get(n)) for n in ("obs", MASK))
        with policy.acting():
            step = actor.act(obs[:, -1] if policy.frame_stack > 1 else obs, mask, None, actor.noise((6000,), None))
        actor.observe(np.ones(6000), batch["truncateds"][t].numpy())
        actor.score(step)
        for name in ("actions", "action_logp"):
            own, other = batch[name][t].numpy(), step[name]
            for edge in np.quantile(other, [0.1, 0.3, 0.5, 0.7, 0.9], 0) + 1e-3:
                assert (abs((own < edge).mean(0) - (other < edge).mean(0)) < 0.04).all()
    assert batch["rewards"].min() >= 0  # no locked door


@pytest.mark.parametrize(
    ("make", "make_policy"), [*EXPLORERS, (sims.IsaacLab3, rp.PPO), (sims.RslRl, partial(rp.PPO, **HISTORY))]
)
def test_nothing_leaves_the_device_within_a_rollout(make, make_policy, monkeypatch):
    """A meta tensor has no values, so reading one, copying it to the CPU or indexing by it raises."""
    generator = torch.Generator
    monkeypatch.setattr("rlpolicy.envs.simulator._refuse_unread_masks", lambda *_: None)  # at the first reset
    monkeypatch.setattr(torch, "Generator", lambda device="cpu": generator())
    metrics = {"episode_metrics": {"log.level": "mean"}} if make is sims.IsaacLab3 else {}
    collector = tensor_collector(make(device="meta"), make_policy(), **metrics)
    with torch.no_grad():
        collector.play(3, 3)
    assert {leaf.device.type for leaf in tree_leaves(collector._steps)} == {"meta"}
    with pytest.raises(RuntimeError, match="meta"):
        collector.take()


def test_moments_on_a_device_are_those_on_the_host():
    values, valid = torch.randn(5, 7, 3) + 1000, torch.rand(5, 7) < 0.6
    values[~valid] = torch.nan
    ours, theirs = Moments._on_device(values, valid), Moments._on_host(values, valid)
    assert ours.count == theirs.count
    np.testing.assert_allclose([ours.mean, ours.variance], [theirs.mean, theirs.variance], rtol=1e-12)


def spoiled(place, change, base=sims.IsaacLab3):
    """A simulator in which one of the values of its third step is changed."""

    class Spoiled(base):
        calls = 0

        def step(self, actions):
            result, self.calls = list(copy.deepcopy(super().step(actions))), self.calls + 1
            if self.calls == 3:
                result[place] = tree_map(change, result[place])
            return tuple(result)

    return Spoiled()


def in_row_2(value):
    return lambda tensor: tensor.index_fill(0, torch.tensor(2), value)


@pytest.mark.parametrize(
    ("place", "change", "message"),
    [
        (0, in_row_2(torch.nan), r"observation \(obs.position\) of environment 2 holds nan"),
        (1, in_row_2(torch.inf), r"reward \(rewards\) of environment 2 holds inf"),
        (0, lambda x: x[:, :1], r"observation \(obs.position\) has shape \(4, 1\), but it must have \(4, 2\)"),
        (0, torch.Tensor.long, r"observation \(obs.position\) has the dtype torch.int64"),
        (0, torch.Tensor.numpy, r"observation \(obs.position\) must be a tensor"),
        (1, lambda x: x.to("meta"), r"reward \(rewards\) is on meta, but .* was on cpu"),
        (1, torch.Tensor.mean, r"reward \(rewards\) has shape \(\)"),
        (1, torch.Tensor.bool, r"reward \(rewards\) has the dtype torch.bool"),
        (2, lambda x: in_row_2(0.5)(x.float()), "terminated of environment 2 is neither 0 nor 1"),
    ],
)
def test_a_fault_names_its_step_field_and_environment(place, change, message):
    with pytest.raises((EnvError, NonFiniteError), match=f"At step 3: (the )?{message}"):
        collect(tensor_collector(spoiled(place, change)))


def test_a_mask_that_allows_nothing_and_a_category_outside_its_space_are_faults():
    stuck = spoiled(0, lambda x: in_row_2(False)(x) if x.dim() == 2 else x, sims.Doors)
    with pytest.raises(EnvError, match="action mask of environment 2 allows nothing"):
        collect(tensor_collector(stuck, rp.PPO()))
    with pytest.raises(EnvError, match=r"\(obs.locked\) of environment 2 is outside Discrete\(3\)"):
        collect(tensor_collector(spoiled(0, lambda x: in_row_2(3)(x) if x.dim() == 1 else x, sims.Doors), rp.PPO()))


@pytest.mark.parametrize("times_out", [True, False])
def test_a_simulator_that_was_taken_to_reset_itself_but_does_not_is_refused(times_out):
    class Endless(sims.Constant):
        def step(self, actions):
            self.t += 1
            return self.t[:, None], self.t, self.t >= 5, {"time_outs": self.t >= 5} if times_out else {}

    with pytest.raises(EnvError, match=r"step\(\) does not reset it"):
        collect(tensor_collector(Endless(False)))
    if not times_out:  # one that says that it resets may have episodes of one step
        Endless.auto_reset = True
        assert collect(tensor_collector(Endless(False))).stats.lengths[-1] == 1


def test_a_simulator_that_may_or_may_not_reset_itself_is_asked():
    sim = sims.Mjlab()
    sim.cfg = None
    with pytest.raises(rp.ConfigError, match="Set its attribute auto_reset"):
        tensor_collector(sim)
    sim = sims.FinalsByEnvironment()
    sim.metadata = {}
    with pytest.raises(rp.ConfigError, match="does not say when it resets"):
        tensor_collector(sim)
