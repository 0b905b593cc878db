"""Stand-ins for each convention of tensor simulators, around one small game, and the same game for the numpy path.

A point walks along a line. Its episode terminates past ±1, and times out after `LIMIT` steps.
"""

from dataclasses import dataclass, field
from types import SimpleNamespace

import gymnasium as gym
import numpy as np
import torch
from gymnasium import spaces
from gymnasium.vector import AutoresetMode

LIMIT = 5
SEEN = spaces.Dict(position=spaces.Box(-np.inf, np.inf, (2,)))
ACTIONS = spaces.Box(-np.inf, np.inf, (1,))


def first_position(env, episode):
    return ((env * 3 + episode * 5) % 7 - 3) / 4


class Walk(gym.Env):
    """One copy in numpy. Its first episode begins at the `age` given."""

    observation_space, action_space = SEEN, ACTIONS

    def __init__(self, index, age=0):
        self.index, self.age, self.episode = index, age, -1

    def reset(self, *, seed=None, options=None):
        self.episode = 0 if seed is not None else self.episode + 1
        self.x, self.t = first_position(self.index, self.episode), self.age if self.episode == 0 else 0
        return self.seen(), {}

    def seen(self):
        return {"position": np.array([self.x, self.episode], np.float32)}

    def step(self, action):
        self.x, self.t = self.x + 0.125 + float(action[0]) / 4, self.t + 1
        return self.seen(), self.x, abs(self.x) > 1, self.t >= LIMIT and abs(self.x) <= 1, {}


class Walks:
    """All copies in torch. Like the real ones, it overwrites the tensors and the dict that it has returned."""

    def __init__(self, num_envs=4, device="cpu"):
        self.num_envs, self.device = num_envs, device
        self.indices = torch.arange(num_envs, device=device)
        self.t, self.episodes = torch.zeros_like(self.indices), torch.zeros_like(self.indices)
        self.position, self.reward = torch.zeros(num_envs, 2, device=device), torch.zeros(num_envs, device=device)
        self.fell, self.late = self.t > 0, self.t > 0
        self.extras = {}
        self.begin()

    def begin(self):
        self.episodes.fill_(-1)
        return self.restart(self.indices >= 0)

    def restart(self, rows):
        self.episodes += rows
        self.t.masked_fill_(rows, 0)
        fresh = torch.stack([first_position(self.indices, self.episodes), self.episodes], 1)
        self.position.copy_(torch.where(rows[:, None], fresh, self.position))
        return {"position": self.position}

    def restart_at(self, indices):
        return self.restart(torch.isin(self.indices, torch.as_tensor(indices, device=self.device)))

    def move(self, actions):
        assert isinstance(actions, torch.Tensor)
        assert (actions.shape, actions.device) == ((self.num_envs, 1), self.position.device)
        self.position[:, 0] += 0.125 + actions[:, 0] / 4
        actions.zero_()
        self.t += 1
        self.reward.copy_(self.position[:, 0])
        self.fell.copy_(self.reward.abs() > 1)
        self.late.copy_((self.t >= LIMIT) & ~self.fell)
        return {"position": self.position}, self.reward, self.fell, self.late, self.extras


class Saved:
    """Adds `state_dict` and `load_state_dict`."""

    def state_dict(self):
        return {"t": self.t, "episodes": self.episodes, "position": self.position}

    def load_state_dict(self, state):
        for name, value in state.items():
            getattr(self, name).copy_(value)


class IsaacLab2(Walks, gym.Env):
    """Resets within the step, and gives no final observation."""

    single_observation_space, single_action_space, max_episode_length = SEEN, ACTIONS, LIMIT

    @property
    def episode_length_buf(self):
        return self.t

    def reset(self, *, seed=None, options=None):
        return self.begin(), self.extras

    def step(self, actions):
        result = self.move(actions)
        self.before_reset()
        self.restart(self.fell | self.late)
        self.extras["log"] = {"Reward/height": self.t.new_full((), 3), "level": 0.5}
        return result

    def before_reset(self):
        pass


class IsaacLab3(IsaacLab2):
    def before_reset(self):
        ended = (self.fell | self.late)[:, None]
        self.extras["final_obs"] = {"position": torch.where(ended, self.position, torch.nan)}


@dataclass
class Box:
    shape: tuple
    dtype: str = "float32"
    low: float = -np.inf
    high: float = np.inf


@dataclass
class Groups:
    spaces: dict = field(default_factory=dict)


class Mjlab(Walks):
    """No `gym.Env`, with spaces of its own, and reset by hand."""

    single_observation_space, single_action_space = Groups({"position": Box((2,))}), Box((1,))
    cfg = SimpleNamespace(auto_reset=False)

    def reset(self, *, seed=None, env_ids=None, options=None):
        return self.begin() if env_ids is None else self.restart_at(env_ids), self.extras

    def step(self, actions):
        return self.move(actions)


class ManiSkill(Walks, gym.Env):
    single_observation_space, single_action_space = SEEN, ACTIONS

    @property
    def elapsed_steps(self):
        return self.t

    def reset(self, *, seed=None, options=None):
        self.extras["success"] = self.t < 0
        return self.restart_at(options["env_idx"]) if options else self.begin(), self.extras

    def step(self, actions):
        result = self.move(actions)
        self.extras["success"] = self.fell.clone()
        return result


class ManiSkillVector(Walks, gym.vector.VectorEnv):
    single_observation_space, single_action_space, auto_reset = SEEN, ACTIONS, True

    def reset(self, *, seed=None, options=None):
        return self.begin(), {}

    def step(self, actions):
        *result, _ = self.move(actions)
        ended, info = self.fell | self.late, {"success": self.t < 0, "x": self.position[:, 0]}
        if ended.any():
            info["final_info"] = {"success": self.fell.clone(), "x": self.position[:, 0].clone()}
            info |= {"final_observation": {"position": self.position.clone()}, "_final_observation": ended}
            self.restart(ended)
        return *result, info


class RslRl(Walks):
    """Four values, flags that are numbers, and neither spaces nor a reset."""

    num_actions, max_episode_length = 1, LIMIT

    @property
    def episode_length_buf(self):
        return self.t

    def get_observations(self):
        return {"position": self.position}

    def step(self, actions):
        obs, rewards, fell, late, extras = self.move(actions)
        extras["time_outs"] = late.float()
        self.before_reset()
        self.restart(fell | late)
        return obs, rewards, (fell | late).long(), extras

    def before_reset(self):
        pass


class RslRlWithFinals(RslRl):
    def before_reset(self):
        self.extras["final_obs"] = {"position": self.position.clone()}


def numpy_to_torch(mode, num_envs=4):
    makers = [lambda index=index: Walk(index) for index in range(num_envs)]
    return gym.wrappers.vector.NumpyToTorch(gym.vector.SyncVectorEnv(makers, autoreset_mode=mode))


class FinalsByEnvironment(Walks, gym.vector.VectorEnv):
    single_observation_space, single_action_space = SEEN, ACTIONS
    metadata = {"autoreset_mode": AutoresetMode.SAME_STEP}  # noqa: RUF012

    def reset(self, *, seed=None, options=None):
        return self.begin(), {}

    def step(self, actions):
        *result, _ = self.move(actions)
        ended = self.fell | self.late
        finals = [{"position": row.clone()} if flag else None for row, flag in zip(self.position, ended, strict=True)]
        self.restart(ended)
        return *result, {"final_obs": finals}


class Vmas(Walks):
    """Two agents push the one point. The second sees it, and is paid, the other way round."""

    def __init__(self, num_envs=4, device="cpu", dict_spaces=False, terminated_truncated=False):
        super().__init__(num_envs, device)
        self.agents = [SimpleNamespace(name="right"), SimpleNamespace(name="left")]
        self.scenario = SimpleNamespace(done=lambda: self.fell)
        self.dict_spaces, self.terminated_truncated = dict_spaces, terminated_truncated
        self.action_space = Groups(self.by_agent(Box((1,)), Box((1,))))

    def by_agent(self, right, left):
        return {"right": right, "left": left} if self.dict_spaces else [right, left]

    def seen(self):
        return self.by_agent(self.position, -self.position)

    def reset(self, seed=None):
        if seed is None:
            self.restart(self.indices >= 0)
        else:
            self.begin()
        return self.seen()

    def reset_at(self, index):
        self.restart_at([index])
        return self.seen()

    def step(self, actions):
        right, left = (actions["right"], actions["left"]) if self.dict_spaces else actions
        _, reward, fell, late, _ = self.move(right - left / 2)
        flags = [fell, late] if self.terminated_truncated else [fell | late]
        return [self.seen(), self.by_agent(reward, -2 * reward), *flags, self.by_agent({}, {})]


class Constant:
    """It pays 1 at every step and times out after five, so with a discount of 0.9 every step is worth 10."""

    def __init__(self, gives_finals, num_envs=16, device="cpu", actions=None):
        self.num_envs, self.gives_finals = num_envs, gives_finals
        self.single_action_space = actions or spaces.Box(-1, 1, (1,))
        self.t = torch.zeros(num_envs, device=device)

    def reset(self):
        return torch.ones_like(self.t.zero_())[:, None]

    def step(self, actions):
        self.t += 1
        late, ones = self.t >= 5, torch.ones_like(self.t)
        self.t.masked_fill_(late, 0)
        return ones[:, None], ones, late & ~late, late, {"final_obs": ones[:, None]} if self.gives_finals else {}


class Doors:
    """Three doors, of which one is locked in turn. Each pays its number, and the locked one -100."""

    single_action_space = spaces.Discrete(3)
    single_observation_space = spaces.Dict(locked=spaces.Discrete(3), action_mask=spaces.MultiBinary(3))
    auto_reset = True

    def __init__(self, num_envs=6, device="cpu"):
        self.num_envs, self.doors = num_envs, torch.arange(3, device=device)
        self.t = torch.arange(num_envs, device=device)

    def reset(self):
        return self.seen(), {}

    def seen(self):
        return {"locked": self.t % 3, "action_mask": self.doors != self.t[:, None] % 3}

    def step(self, actions):
        rewards = torch.where(actions == self.t % 3, -100.0, actions)
        self.t += 1
        late = self.t % 4 == 0
        return self.seen(), rewards, late & ~late, late, {"final_obs": self.seen()}
