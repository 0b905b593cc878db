"""rlpolicy beside Stable-Baselines3, and optionally SBX and RLlib: the same networks, epochs and minibatches.

Every measurement is a fresh process with one thread, and the libraries take turns. rlpolicy runs through its public API
with its default logging, checkpoints, progress lines and normalisers; SB3 and SBX log and normalise nothing.
Needs the `bench` extra, and an otherwise idle machine. docs/benchmarks/speed.md has the results.
"""

import argparse
import platform
import sys
from importlib.metadata import version

import bench_agents
import bench_offline
import bench_replay
import bench_rollouts
import bench_runners
import bench_scale
import bench_teams
import bench_workers
from bench_harness import require_peers
from rsl_rl_peer import require_rsl_rl


def main() -> None:
    parts = ["steady", "whole", "habits", "action", "agents", "replay", "quantiles", "hindsight", "offline"]
    parts += ["workers", "runners", "scale", "qmix", "teams", "simulators"]
    workloads = list(bench_rollouts.WORKLOADS)
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--parts", nargs="+", choices=parts, default=parts)
    parser.add_argument("--workloads", nargs="+", choices=workloads, default=workloads)
    parser.add_argument("--rounds", type=int, default=3, help="turns that each library takes; medians are shown")
    parser.add_argument("--seconds", type=float, default=5, help="timed in each steady-state turn")
    parser.add_argument("--rllib", metavar="PYTHON", help="an interpreter with ray[rllib], torch, mujoco and mpe2")
    parser.add_argument("--sbx", metavar="PYTHON", help="an interpreter with sbx-rl and mujoco")
    parser.add_argument("--benchmarl", metavar="PYTHON", help="an interpreter with benchmarl and mpe2")
    args = parser.parse_args()
    peers = {
        name: python for name, python in (("SB3", sys.executable), ("SBX", args.sbx), ("RLlib", args.rllib)) if python
    }
    packages = ["rlpolicy", "torch", "lightning", "gymnasium"]
    if {"steady", "whole", "action", "replay", "quantiles", "hindsight", "runners"} & set(args.parts):
        require_peers()
        packages.append("stable-baselines3")
    if "simulators" in args.parts:
        require_rsl_rl()
        packages.append("rsl-rl-lib")
    print(
        platform.machine(),
        "Python",
        platform.python_version(),
        *(f"{name} {version(name)}" for name in packages),
    )
    if "steady" in args.parts:
        bench_rollouts.steady_state(args.workloads, args.rounds, args.seconds, peers)
    if "whole" in args.parts:
        bench_rollouts.whole_runs(args.rounds)
    if "habits" in args.parts:
        bench_rollouts.lightning_habits(args.rounds, args.seconds)
    if "action" in args.parts:
        bench_rollouts.single_actions()
    if "agents" in args.parts:
        bench_agents.run(args.rounds, args.seconds, args.rllib)
    if "replay" in args.parts:
        bench_replay.run(args.rounds, args.seconds, peers)
    if "quantiles" in args.parts:
        bench_replay.run(args.rounds, args.seconds, {"SB3": sys.executable}, bench_replay.QUANTILES)
    if "hindsight" in args.parts:
        bench_replay.run(args.rounds, args.seconds, {"SB3": sys.executable}, bench_replay.HINDSIGHT)
    if "offline" in args.parts:
        bench_offline.run(args.rounds, args.seconds, args.rllib)
    if "workers" in args.parts:
        bench_workers.run(args.rounds, args.seconds)
    if "runners" in args.parts:
        bench_runners.run(args.rounds, args.seconds, args.rllib)
    if "scale" in args.parts:
        bench_scale.run(args.rounds, args.seconds)
    if "qmix" in args.parts:
        bench_teams.beside_benchmarl(args.rounds, args.seconds, args.benchmarl)
    if "teams" in args.parts:
        bench_teams.team_sizes(args.rounds, args.seconds)
    if "simulators" in args.parts:
        import bench_simulators  # last, because it imports torch, which would count in other processes' peak memory

        bench_simulators.run(args.rounds, args.seconds)


if __name__ == "__main__":
    main()
