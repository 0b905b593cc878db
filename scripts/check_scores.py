"""Train with seeds 0 to 4 through the command line, and report each policy's mean evaluation return.

    python scripts/check_scores.py --bar 495 --config ppo/cartpole --trainer.strategy fused

Options that are not this script's go to `rlpolicy fit`. It exits with 1 if the mean is under the bar.
"""

import argparse
import json
import os
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path


def rlpolicy(*arguments: str) -> str:
    command, environ = [sys.executable, "-m", "rlpolicy", *arguments], os.environ | {"OMP_NUM_THREADS": "1"}
    return subprocess.run(command, env=environ, check=True, stdout=subprocess.PIPE, text=True).stdout


def main() -> int:
    parser = argparse.ArgumentParser(
        description=__doc__, allow_abbrev=False, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--bar", type=float, default=float("-inf"))
    parser.add_argument("--seeds", type=int, default=5, help="how many, counted from 0")
    parser.add_argument("--episodes", default="100", help="greedy evaluation episodes for each seed")
    parser.add_argument("--opponent", help="score the share of episodes won against this, as in `rlpolicy test`")
    args, fit_options = parser.parse_known_args()
    scores = []
    for seed in range(args.seeds):
        with tempfile.TemporaryDirectory() as root:
            start = time.time()
            output = rlpolicy("fit", *fit_options, "--seed", str(seed), "--trainer.default_root_dir", root)
            seconds, run = time.time() - start, Path(root, "version_0")
            where = ["--ckpt_path", str(run), "--config", str(run / "config.yaml")]
            where += ["--opponent", args.opponent] if args.opponent else []
            result = json.loads(rlpolicy("test", *where, "--episodes", args.episodes, "--json"))
            scores.append(result["win_rate" if args.opponent else "mean_return"])
        path = "stock" if "Stock path" in output else "fused"
        print(f"seed {seed}: {scores[-1]:.4g} ({path} path, {seconds:.0f} s with start-up)", flush=True)
    print(f"mean {statistics.mean(scores):.4g}, standard deviation {statistics.pstdev(scores):.3g}")
    return int(statistics.mean(scores) < args.bar)


if __name__ == "__main__":
    sys.exit(main())
