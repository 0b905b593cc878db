"""Every cell of the table in docs/algorithms/index.md: a yes trains and acts, and a no is refused before any update."""

import tempfile
from collections.abc import Callable
from dataclasses import dataclass, field, replace

import numpy as np
import pytest
import torch
from gymnasium import spaces
from pettingzoo import ParallelEnv
from pettingzoo.utils import parallel_to_aec

import rlpolicy as rp
from rlpolicy.algorithms import ALGORITHMS
from tests import contract
from tests.docs.pages import plain, tables
from tests.envs import resuming
from tests.toys import SILENT, Masked, Strict


def read_cells():
    """Each cell by its row's label and its algorithm. A label begins with its section."""
    _, (header, *rows) = tables("docs/algorithms/index.md")
    names, section, cells = [plain(name) for name in header[1:]], "", {}
    for label, *answers in rows:
        if label.startswith("**"):
            section = plain(label)
        else:
            cells |= {(f"{section}: {plain(label)}", n): plain(a) for n, a in zip(names, answers, strict=True)}
    return cells


CELLS = read_cells()
VECTOR, CHOICE, BOUNDED = spaces.Box(-1, 1, (2,)), spaces.Discrete(3), spaces.Box(-1, 2, (2,))
TEAMS, CONTINUOUS = ("MAPPO", "COMA", "VDN", "QMIX"), ("SAC", "TQC", "TD3", "TD3BC")


class Pair(ParallelEnv):
    """Two agents, each in a copy of a Gymnasium environment, until either copy ends."""

    metadata, render_mode = {}, None  # PettingZoo's conversion reads them

    def __init__(self, make):
        self.possible_agents = ["a", "b"]
        self.envs = {agent: make() for agent in self.possible_agents}

    def observation_space(self, agent):
        return self.envs[agent].observation_space

    def action_space(self, agent):
        return self.envs[agent].action_space

    def by_agent(self, results):
        return tuple(dict(zip(self.envs, column, strict=True)) for column in zip(*results, strict=True))

    def reset(self, seed=None, options=None):
        self.agents = list(self.possible_agents)
        return self.by_agent(env.reset(seed=seed) for env in self.envs.values())

    def step(self, actions):
        obs, rewards, ends, cuts, infos = self.by_agent(env.step(actions[agent]) for agent, env in self.envs.items())
        self.agents = [] if any(ends.values()) else self.agents
        return obs, rewards, dict.fromkeys(ends, not self.agents), cuts, infos


class Branching(Strict):
    """Fails on an action that is not in its tree."""

    def __init__(self):
        super().__init__(VECTOR, spaces.MultiDiscrete([3, 3]))
        self.info = {"valid_action_tree": {0: {1: {}}, 2: {0: {}, 2: {}}}}

    def reset(self, *, seed=None, options=None):
        return super().reset(seed=seed)[0], self.info

    def step(self, action):
        assert action[1] in self.info["valid_action_tree"][action[0]]
        return *super().step(action)[:4], self.info


def entities():
    space = spaces.Sequence(VECTOR)
    space.max_length = 50
    return space


@dataclass(frozen=True)
class Trial:
    """How a row is tried. Whatever is left out is something that the algorithm supports."""

    observations: spaces.Space = field(default_factory=lambda: VECTOR)
    actions: spaces.Space | None = None
    env: Callable | None = None
    agents: str | None = None
    data: str | None = None
    options: dict = field(default_factory=dict)
    in_container: bool = False
    estimates: bool = False
    refusal: str = "never refused"  # what the error must say


PARTS = spaces.Dict(a=CHOICE, b=spaces.Tuple([spaces.MultiDiscrete([2, 3]), spaces.MultiBinary(2)]))
WRONG_ACTIONS = "needs .*(Discrete|continuous)"
WRONG_DATA = "learns from"
TRIALS = {
    "Observations: Box": Trial(spaces.Box(-np.inf, np.inf, (2, 3), np.float64)),
    "Observations: images": Trial(spaces.Box(0, 255, (7, 7, 3), np.uint8)),
    "Observations: Discrete, MultiDiscrete, MultiBinary, in any Dict or Tuple": Trial(PARTS),
    "Observations: Sequence": Trial(entities(), refusal="Sequence"),
    "Observations: Text": Trial(spaces.Text(3), refusal="Text"),
    "Actions: Discrete": Trial(actions=spaces.Discrete(3, start=-1), refusal=WRONG_ACTIONS),
    "Actions: MultiDiscrete": Trial(actions=spaces.MultiDiscrete([2, 3]), refusal=WRONG_ACTIONS),
    "Actions: MultiBinary": Trial(actions=spaces.MultiBinary(2), refusal=WRONG_ACTIONS),
    "Actions: bounded Box": Trial(actions=BOUNDED, refusal=WRONG_ACTIONS),
    "Actions: unbounded Box": Trial(
        actions=spaces.Box(-np.inf, np.inf, (2,)), refusal=f"{WRONG_ACTIONS}|action_bounds"
    ),
    "Actions: Dict or Tuple of bounded boxes": Trial(
        actions=spaces.Dict(a=BOUNDED, b=spaces.Tuple([VECTOR])), refusal=WRONG_ACTIONS
    ),
    "Actions: Dict or Tuple with discrete parts": Trial(actions=spaces.Tuple([PARTS, BOUNDED]), refusal=WRONG_ACTIONS),
    "Actions: masks": Trial(env=Masked, refusal=WRONG_ACTIONS),
    "Actions: action trees": Trial(env=Branching, refusal=f"{WRONG_ACTIONS}|trees"),
    "History: LSTM or GRU": Trial(options={"memory": "lstm"}, refusal="no memory"),
    "History: frame_stack": Trial(options={"frame_stack": 2}),
    "Agents: one, in Gymnasium": Trial(agents="one", refusal="trains a team"),
    "Agents: several, in parallel": Trial(agents="parallel"),
    "Agents: several, turn-based": Trial(agents="in turn", refusal="turn-based"),
    "Agents: in a MultiAgent": Trial(agents="parallel", in_container=True),
    "Learns from: rollouts": Trial(data="rollout", refusal=WRONG_DATA),
    "Learns from: replay, with priorities and n steps": Trial(data="replay", refusal=WRONG_DATA),
    "Learns from: offline data": Trial(data="offline", refusal=WRONG_DATA),
    "Running: off-policy evaluation": Trial(estimates=True, refusal="cannot be estimated"),
}


def environment(name, trial):
    def single():
        usual = BOUNDED if name in CONTINUOUS else CHOICE
        return trial.env() if trial.env else Strict(trial.observations, trial.actions or usual)

    agents = trial.agents or ("parallel" if name in TEAMS else "one")
    return {"one": single, "parallel": lambda: Pair(single), "in turn": lambda: parallel_to_aec(Pair(single))}[agents]


def recorded(env):
    folder = tempfile.mkdtemp(dir=".")
    rp.record("random", env, folder, episodes=4, seed=0)
    return folder


def data_module(kind, env):
    if kind == "rollout":
        return rp.RolloutDataModule(env, 1, 8, 8, 1)
    if kind == "replay":
        sizes = {"buffer_size": 64, "warmup_steps": 8, "iteration_steps": 4}
        return rp.ReplayDataModule(env, 1, 2, 8, 0.5, prioritized=True, n_step=2, **sizes)
    return rp.OfflineDataModule(recorded(env), env, 8, iteration_updates=2)


class Attempt(rp.Callback):
    """Trains an algorithm for one iteration, and plays it in an environment that fails on an illegal action."""

    first = None

    def on_train_batch_start(self, trainer, policy, *_):
        self.first = self.first or [parameter.clone() for parameter in policy.parameters()]

    def run(self, name, trial):
        cls, env = ALGORITHMS[name], environment(name, trial)
        policy = cls(hidden_sizes=[4], memory_size=4, max_seq_len=2, **trial.options)
        policy = rp.MultiAgent({"both": policy}) if trial.in_container else policy
        data = data_module(trial.data or cls.learns_from, env)
        if trial.estimates:
            policy.take_spaces_of(data)
            agent = "a" if name in TEAMS else None
            estimates = rp.estimate(policy, recorded(env), agent=agent, fit_updates=2, greedy=name.endswith("QN"))
            assert np.isfinite(estimates["doubly_robust"].v_target)
        rp.Trainer(max_epochs=1, strategy="stock", callbacks=[self], **SILENT).fit(policy, datamodule=data)
        assert not all(map(torch.equal, self.first, policy.parameters()))
        assert rp.evaluate(policy, env, episodes=1).lengths[0] > 0


def assert_refused(name, trial):
    attempt = Attempt()
    with pytest.raises(rp.RLPolicyError, match=trial.refusal):
        attempt.run(name, trial)
    assert attempt.first is None


@pytest.mark.slow
@pytest.mark.parametrize("name", ALGORITHMS)
@pytest.mark.parametrize("row", TRIALS)
def test_a_cell_by_trying_it(row, name):
    trial, cell = TRIALS[row], CELLS[row, name]
    assert cell in ("yes", "no", "Discrete")
    if cell != "no":
        Attempt().run(name, trial)
    if cell != "yes":
        assert_refused(name, trial if cell == "no" else replace(trial, actions=BOUNDED))


def algorithms_of(makers):
    return {type(make()).__name__ for make in makers}


def contract_cases(team_cases):
    makers = [cls for cls, *_ in contract.ALGORITHMS.values()]
    return algorithms_of([*makers, *(contract.TEAMS[case][0] for case in team_cases)])


def rank_cases():
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("RANK", "0")
        from tests.strategies import two_ranks
    return algorithms_of(case[0] for case in two_ranks.ALGORITHMS.values())


# These need a second process, or take long, so a cell stands for a case of the test that does so.
TESTED_ELSEWHERE = {
    "Running: traced update": lambda: contract_cases(contract.TEAMS),
    "Running: several ranks": rank_cases,
    "Running: exact resume": lambda: algorithms_of(case[0] for case in resuming.CASES.values()),
    "Running: export": lambda: contract_cases(contract.EXPORTED),
}


@pytest.mark.parametrize("row", TESTED_ELSEWHERE)
def test_a_row_by_the_cases_of_its_own_test(row):
    tested = TESTED_ELSEWHERE[row]()
    assert {name: CELLS[row, name] for name in ALGORITHMS} == dict.fromkeys(tested & set(ALGORITHMS), "yes")


def test_the_table_has_every_algorithm_and_no_row_that_goes_unchecked():
    assert set(CELLS) == {(row, name) for row in (*TRIALS, *TESTED_ELSEWHERE) for name in ALGORITHMS}
