"""Acting in environments for a fixed number of steps."""

import numpy as np
import torch

from rlpolicy.batch import Batch
from rlpolicy.data.episodes import EpisodeTally
from rlpolicy.envs.seeding import Stream, derive_seed
from rlpolicy.envs.vector import Envs, Steps
from rlpolicy.errors import EnvError, NonFiniteError
from rlpolicy.policy.base import Policy
from rlpolicy.policy.statistics import Experience


class Collector:
    """Collects rollouts, each going on where the last one stopped.

    Per step it runs only the actor and the environments. The rest is done once, on the whole rollout.

    Args:
        envs: The environments, which it resets.
        seed: The run's seed.
        place: What else sets these streams apart: the rank, and the step that the run starts from.
    """

    def __init__(self, envs: Envs, seed: int, *place: int) -> None:
        self.envs = envs
        seeds = [derive_seed(seed, Stream.ENVIRONMENTS, *place, index) for index in range(envs.count)]
        try:
            self._obs = envs.reset(seeds)
        except (EnvError, NonFiniteError) as error:
            raise _at("the first reset", error) from None
        self._generator = torch.Generator().manual_seed(derive_seed(seed, Stream.ACTIONS, *place))
        self._tally = EpisodeTally(envs.count)
        self._steps_taken = 0

    def collect(self, policy: Policy, steps: int) -> tuple[Batch, Experience]:
        """`steps` steps of every environment, as `[time, env]` columns on the CPU."""
        envs, distribution = self.envs, policy.distribution
        actor, draw, decode = policy.numpy_networks()[0], distribution.draw, envs.actions.decode
        out = envs.allocate(steps)
        obs = out.obs
        obs[0] = self._obs
        noise = distribution.noise((steps, envs.count, envs.actions.size), self._generator)
        all_inputs, all_actions = [], []
        try:
            for t in range(steps):
                inputs = actor(obs[t])
                actions = draw(inputs, noise[t])
                envs.step(decode(actions), out, t)
                all_inputs.append(inputs)
                all_actions.append(actions)
        except (EnvError, NonFiniteError) as error:
            raise _at(self._step(t), error) from None
        self._obs = obs[-1].copy()

        new_obs = self._true_next_observations(out)
        out.rewards[~out.valid] = out.raw_rewards[~out.valid] = 0
        with np.errstate(over="ignore"):
            rewards = out.rewards.astype(np.float32)
        if not np.isfinite(rewards).all():
            t, index = np.argwhere(~np.isfinite(rewards))[0].tolist()
            problem = f"the reward (rewards) of environment {index} is {rewards[t, index]} as a float32"
            raise _at(self._step(t), NonFiniteError(problem))
        self._steps_taken += steps

        rollout = Batch(
            obs=obs[:-1],
            actions=np.array(all_actions),
            rewards=rewards,
            terminateds=out.terminateds & out.valid,
            truncateds=out.truncateds & out.valid,
            new_obs=new_obs,
            valid=out.valid,
            action_dist_inputs=np.array(all_inputs),
        )
        episodes = self._tally.add(out.raw_rewards, rollout["terminateds"] | rollout["truncateds"], out.valid)
        rollout = Batch({name: torch.from_numpy(column) for name, column in rollout.items()})
        rollout["action_logp"] = distribution(rollout["action_dist_inputs"]).logp(rollout["actions"])
        return rollout, Experience(int(np.count_nonzero(out.valid)), *episodes)

    def _true_next_observations(self, out: Steps) -> np.ndarray:
        new_obs = out.obs[1:].copy()
        for t, index, final in out.finals:
            new_obs[t, index] = final
            try:
                self.envs.observations.admit(new_obs[t, index : index + 1], index)
            except (EnvError, NonFiniteError) as error:
                raise _at(f"{self._step(t)}, an episode's last", error) from None
        return new_obs

    def _step(self, t: int) -> str:
        return f"step {self._steps_taken + t + 1:,}"


def _at(moment: str, error: Exception) -> Exception:
    return type(error)(
        f"At {moment}: {error}. Steps are counted per environment, from this run's start. "
        "Fix the environment; the last checkpoint stays."
    )
