"""The config ppo/go1 beside rsl_rl: the same simulator, steps, networks and recipe, compared by return and CPU time.

Each run is a fresh process with one thread for the networks and one for EnvPool. The score is the mean return of greedy
episodes on new copies, which are the same for every run. rsl_rl has no `critic_lr`, so its critic follows the adapted
rate. Needs envpool and rsl-rl-lib.
"""

import argparse
import json
import sys
import time
from collections.abc import Callable
from typing import Any

import numpy as np
from bench_harness import Clock, header, in_fresh_process, report, row
from rsl_rl_peer import require_rsl_rl, runner_for

TASK = "Go1JoystickFlatTerrain-v1"
EPISODES, EVALUATION_SEED = 32, 10_000

Act = Callable[[np.ndarray], np.ndarray]
"""From a batch of the actor's observations to greedy actions."""


def make_pool(copies: int, seed: int) -> Any:
    import envpool

    return envpool.make_gymnasium(TASK, num_envs=copies, num_threads=1, seed=seed)


class RslRlPool:
    """A pool as rsl_rl's `VecEnv`, which resets a copy within the step that ends its episode."""

    num_actions, device, cfg = 12, "cpu", None

    def __init__(self, copies: int, seed: int) -> None:
        self.num_envs, self.pool = copies, make_pool(copies, seed)
        self.obs = self.pool.reset()[0]

    def get_observations(self) -> Any:
        import torch
        from tensordict import TensorDict

        return TensorDict({key: torch.tensor(x, dtype=torch.float32) for key, x in self.obs.items()}, [self.num_envs])

    def step(self, actions: Any) -> Any:
        import torch

        self.obs, rewards, terminated, truncated, _ = self.pool.step(actions.clamp(-1, 1).double().numpy())
        dones = terminated | truncated
        if dones.any():
            for key, first in self.pool.reset(np.flatnonzero(dones).astype(np.int32))[0].items():
                self.obs[key][dones] = first
        extras = {"time_outs": torch.tensor(truncated & ~terminated)}
        return self.get_observations(), torch.tensor(rewards, dtype=torch.float32), torch.tensor(dones), extras


def train_rsl_rl(model: dict[str, Any], data: dict[str, Any], steps: int, seed: int) -> Act:
    import torch

    torch.manual_seed(seed)
    groups = {"actor": ["state"], "critic": ["privileged_state"]}
    runner = runner_for(RslRlPool(data["num_envs"], seed), model, data, groups)
    runner.learn(steps // (data["num_envs"] * data["rollout_steps"]))
    actor = runner.get_inference_policy()
    return lambda state: actor({"state": torch.tensor(state, dtype=torch.float32)}).detach().clamp(-1, 1).numpy()


def train_rlpolicy(model: dict[str, Any], data: dict[str, Any], steps: int, seed: int) -> Act:
    import lightning

    import rlpolicy as rp

    lightning.seed_everything(seed, verbose=False)
    policy, rollouts = rp.PPO(**model), rp.RolloutDataModule(**data, env_kwargs={"num_threads": 1})
    rp.Trainer(steps, accelerator="cpu").fit(policy, datamodule=rollouts)
    return lambda state: policy.compute_actions({"state": state}, explore=False)[0]


def play(act: Act) -> list[float]:
    """The return of one episode on each copy."""
    pool, returns, live = make_pool(EPISODES, EVALUATION_SEED), np.zeros(EPISODES), np.ones(EPISODES, bool)
    obs = pool.reset()[0]
    while live.any():
        obs, rewards, terminated, truncated, _ = pool.step(act(obs["state"]).astype(np.float64))
        returns += rewards * live
        live &= ~(terminated | truncated)
    return returns.tolist()


def stand_still(**_: Any) -> Act:
    return lambda state: np.zeros((len(state), RslRlPool.num_actions))


LIBRARIES: dict[str, Callable[..., Act]] = {"rlpolicy": train_rlpolicy, "rsl_rl": train_rsl_rl, "none": stand_still}


def work(library: str, **job: Any) -> None:
    """One run, in this process. Its time includes the imports and building the simulator."""
    act = LIBRARIES[library](**job)
    report({"cpu_seconds": time.process_time(), "returns": play(act)}, Clock(0))


def main() -> None:
    from rlpolicy.cli.config import read_config

    config = read_config("ppo/go1")
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--libraries", nargs="+", choices=list(LIBRARIES), default=list(LIBRARIES), help="none stands")
    parser.add_argument("--seeds", nargs="+", type=int, default=[0])
    parser.add_argument("--steps", type=int, default=config["total_steps"])
    args = parser.parse_args()
    require_rsl_rl()
    header("library", "seed", "return ± standard error", "CPU seconds")
    for seed in args.seeds:
        for library in args.libraries:
            job = {"model": config["model"]["init_args"], "data": config["data"], "steps": args.steps, "seed": seed}
            result = in_fresh_process(__file__, job | {"library": library})
            mean, error = np.mean(result["returns"]), np.std(result["returns"], ddof=1) / EPISODES**0.5
            row(library, seed, f"{mean:.1f} ± {error:.1f}", f"{result['cpu_seconds']:.0f}")


if __name__ == "__main__":
    work(**json.loads(sys.argv[-1])) if "--job" in sys.argv else main()
