"""`actor_keys` and `critic_keys`: what each network sees."""

import gymnasium as gym
import numpy as np
import pytest
import torch
from torch import nn

import rlpolicy as rp
from rlpolicy.loading import warm_start
from tests.games import Squad
from tests.toys import collect, fit

BOX = gym.spaces.Box(-np.inf, np.inf, (2,))
SMALL = {"hidden_sizes": [8]}
HISTORY = {"memory": "lstm", "memory_size": 4, "max_seq_len": 3, "frame_stack": 2, "use_prev_reward": True}


class Groups(gym.Env):
    """One step, which pays the first number of the last group. Every group is noise."""

    action_space = gym.spaces.Box(-1, 1, (1,))

    def __init__(self, names=("policy", "critic")):
        self.names, self.observation_space = names, gym.spaces.Dict(dict.fromkeys(names, BOX))

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.obs = {name: self.np_random.normal(size=2).astype(np.float32) for name in self.names}
        return self.obs, {}

    def step(self, action):
        return self.obs, float(self.obs[self.names[-1]][0]), True, False, {}


class Everything(nn.Module):
    """Reads whatever it is given."""

    def forward(self, obs):
        return torch.cat(list(obs.values()), -1)


class Replaced(rp.PPO):
    def build(self):
        super().build()
        self.encoder = Everything()


def built(cls=rp.PPO, names=("policy", "critic"), **options):
    return cls(observation_space=Groups(names).observation_space, action_space=Groups.action_space, **SMALL | options)


@pytest.mark.parametrize(
    ("names", "options", "actor", "critic"),
    [
        (["policy", "critic"], {}, ["policy"], ["critic"]),
        (["actor", "critic"], {}, ["actor"], ["critic"]),
        (["state", "pose", "privileged_state"], {}, ["pose", "state"], ["privileged_state"]),
        (["policy", "privileged"], {}, ["policy"], None),
        (["policy"], {}, None, None),
        (["speed", "critical"], {}, None, None),
        (["a", "b", "c"], {"actor_keys": ["a"]}, ["a"], None),
        (["policy", "critic"], {"actor_keys": ["critic", "policy"]}, None, ["critic"]),
    ],
)
def test_groups_are_split_by_their_names(names, options, actor, critic):
    policy = built(names=names, **options)
    policy.require_clear_views()
    assert (policy.actor_view.keys, policy.critic_view.keys) == (actor, critic)


@pytest.mark.parametrize(
    ("names", "options", "message"),
    [
        (["policy", "heights"], {}, "has heights, which may be privileged"),
        (["student", "teacher"], {}, "has teacher, which may be privileged"),
        (["state", "privilegedObs", "CRITIC-2"], {}, "has CRITIC-2.*privilegedObs, which may be privileged"),
        (["a", "b"], {"critic_keys": ["a", "b"]}, "the actor would still see the whole"),
        (["policy", "critic"], {"actor_keys": ["polcy"]}, "actor_keys.*no key 'polcy'.*policy"),
        (["policy", "critic"], {"actor_keys": "policy"}, "must be a list"),
    ],
)
def test_unclear_keys_stop_the_run(names, options, message):
    with pytest.raises(rp.ConfigError, match=message):
        fit(rp.PPO(**options), lambda: Groups(names))


def test_a_privileged_group_inside_another_key_stops_the_run():
    def nested(outer, **options):
        space = gym.spaces.Dict({outer: Groups().observation_space})
        return rp.PPO(observation_space=space, action_space=Groups.action_space, **options)

    with pytest.raises(rp.ConfigError, match=r"would see robot\.critic, which may be privileged"):
        nested("robot").require_clear_views()
    nested("robot", actor_keys=["robot.policy"]).require_clear_views()
    nested("actor").require_clear_views()


def test_keys_are_refused_where_they_would_do_nothing():
    with pytest.raises(rp.ConfigError, match="no critic, so critic_keys"):
        built(rp.BC, critic_keys=["critic"]).current_optimizers()
    with pytest.raises(rp.ConfigError, match="selects from a Dict"):
        fit(rp.PPO(actor_keys=["a"]), "CartPole-v1")


@pytest.mark.parametrize(
    ("cls", "options"),
    [(cls, {}) for cls in (rp.PPO, Replaced, rp.SAC, rp.TD3, rp.BC, rp.MARWIL, rp.IQL, rp.CQL)]
    + [(rp.PPO, HISTORY), (rp.PPO, {"encoder": Everything}), (rp.SAC, {"encoder": Everything})],
)
def test_the_actor_is_blind_to_the_critics_keys_and_needs_none(cls, options, capsys):
    policy = cls(lr=0.01, **SMALL, **options)
    fit(policy, Groups, 2).save_checkpoint("a.ckpt")
    assert f"The actor sees policy{'' if cls is rp.BC else ', and the critic sees critic'}." in capsys.readouterr().out
    results = []
    for player, secret in [(policy, {"critic": [1, 2]}), (policy, {"critic": [-9, 5]}), (rp.load("a.ckpt"), {})]:
        state = None
        for seen in ([0.5, 1], [-1, 0.2]):
            action, state, extras = player.compute_single_action(
                {"policy": seen} | secret, state, None, 1, explore=False
            )
        results.append((action, extras["action_dist_inputs"], state[:2] if "memory" in options else []))
        assert ("vf_preds" in extras) == (bool(secret) and policy.critic is not None)
    np.testing.assert_equal(results[1:], [results[0]] * 2)
    assert policy.compute_actions([{"policy": [0, 1]}] * 3)[0].shape == (3, 1)
    assert policy.compute_actions({"policy": np.ones((3, 2))})[0].shape == (3, 1)


@pytest.mark.parametrize("cls", [rp.SAC, rp.TD3, rp.IQL, rp.CQL])
def test_critics_of_actions_read_and_normalise_their_own_keys(cls):
    fit(policy := cls(**SMALL), Groups, 2)
    assert policy.critics.encoder.keys == ["critic"]
    assert policy.critics.encoder.parts[0].normalizer.mean.any()


@pytest.mark.parametrize("cls", [rp.MAPPO, rp.COMA])
def test_a_central_critic_reads_its_own_keys(cls):
    class Spied(Squad):
        def observation_space(self, agent):
            return gym.spaces.Dict(actor=super().observation_space(agent), critic=BOX)

        def reset(self, **options):
            return self.split(*super().reset(**options))

        def step(self, actions):
            return self.split(*super().step(actions))

        def split(self, obs, *rest):
            return {agent: {"actor": own, "critic": np.ones(2, "f")} for agent, own in obs.items()}, *rest

    fit(policy := cls(critic_hidden_sizes=[4], **SMALL), Spied)
    assert (policy.encoder.keys, policy.central_critic.observation_encoder.keys) == (["actor"], ["critic"])


@pytest.mark.slow
@pytest.mark.parametrize("options", [{}, HISTORY])
def test_the_critic_learns_what_only_it_can_see(options):
    policy = rp.PPO(lr=0.02, critic_hidden_sizes=[], **SMALL, **options)
    assert fit(policy, Groups, 14, epochs=12).callback_metrics["train/explained_variance"] > 0.9


def test_a_mask_in_the_observation_stays_with_the_actor():
    space = gym.spaces.Dict(policy=BOX, critic=BOX, action_mask=gym.spaces.MultiBinary(3))
    policy = rp.PPO(observation_space=space, action_space=gym.spaces.Discrete(3))
    policy.require_clear_views()
    assert set(policy.compute_actions([{"policy": [0, 0], "action_mask": [0, 0, 1]}] * 9)[0]) == {2}


@pytest.mark.slow
def test_an_export_takes_only_the_actors_keys():
    policy = built(frame_stack=2)
    program = torch.export.load(policy.export_model(".")).module()
    action, *_ = program(torch.ones(2, 2), torch.zeros(2, 1, 2), torch.zeros(2, dtype=torch.bool))
    assert action[0].numpy() == pytest.approx(policy.compute_single_action({"policy": [1, 1]}, explore=False)[0])


@pytest.mark.parametrize("names", [("policy", "critic"), ("policy", "heights")])
def test_a_checkpoint_from_before_the_split_keeps_its_networks(names):
    old = rp.PPO(actor_keys=list(names), critic_keys=list(names), **SMALL)
    fit(old, lambda: Groups(names)).save_checkpoint("a.ckpt")
    checkpoint = torch.load("a.ckpt")
    del checkpoint["rlpolicy"]["keys"]
    for arguments in (checkpoint["rlpolicy"]["policy"]["init_args"], checkpoint["hyper_parameters"]):
        del arguments["actor_keys"], arguments["critic_keys"]
    torch.save(checkpoint, "a.ckpt")
    obs = collect(lambda: Groups(names), 1, policy=old)[0].map(lambda column: column[0])["obs"]
    assert torch.equal(rp.load("a.ckpt")(obs), old(obs))
    trainer = rp.Trainer(max_epochs=2, logger=False, enable_progress_bar=False, strategy="stock")
    data = rp.RolloutDataModule(lambda: Groups(names), 2, 16, epochs=2)
    trainer.fit(resumed := rp.PPO(**SMALL), datamodule=data, ckpt_path="a.ckpt")
    assert (resumed.counters.iterations, resumed.encoder.keys, resumed.critic_encoder) == (2, sorted(names), None)


def test_weights_are_never_given_other_keys_of_the_same_size():
    fit(old := rp.PPO(**SMALL), Groups).save_checkpoint("a.ckpt")
    for option, keys in [("actor_keys", ["critic"]), ("critic_keys", ["policy"])]:
        with pytest.raises(rp.CheckpointError, match=f"Leave {option} out"):
            rp.load("a.ckpt", **{option: keys})
    assert "(new: critic)" in warm_start(new := rp.PPO(critic_keys=["policy"], **SMALL), "a.ckpt")
    assert torch.equal(new.actor[0].weight, old.actor[0].weight)
