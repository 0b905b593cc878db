"""`rlpolicy test`."""

import json
import sys
from contextlib import redirect_stdout

from rlpolicy.cli.trained import Trained, checkpoint_parser
from rlpolicy.evaluation.evaluate import evaluate
from rlpolicy.evaluation.result import Evaluation


def summary(result: Evaluation) -> str:
    """The result in a sentence or two."""
    text = (
        f"Mean return {result.mean_return:,.6g} ± {result.std_return:,.3g} (standard deviation) over "
        f"{len(result.returns):,} episodes, from {min(result.returns):,.6g} to {max(result.returns):,.6g}. "
        f"Mean length {result.mean_length:,.6g}."
    )
    lines = [f"{text} {result.capped:,} were cut off at {max(result.lengths):,} steps." if result.capped else text]
    tables = {"Mean return by agent": result.mean_agent_returns, "By policy, for one agent": result.mean_policy_returns}
    for title, means in (tables | {"Episode metrics": result.mean_metrics}).items():
        if means:
            lines.append(f"{title}: {', '.join(f'{name} {mean:,.6g}' for name, mean in means.items())}.")
    if result.win_rate is not None:
        lines.append(f"The policy earned more than its opponent in {result.win_rate:.1%} of the episodes.")
    return "\n".join(lines)


def run(arguments: list[str]) -> None:
    """Evaluate a checkpoint."""
    description = "Play episodes with a checkpoint's policy, in the environment that it was trained in."
    parser = checkpoint_parser("test", "[--episodes 10] [--json] [options]", description, episodes=10)
    parser.add_argument("--json", action="store_true", help="Print one JSON object, with every episode's return.")
    trained = Trained(parser, arguments)
    with redirect_stdout(sys.stderr):  # what an environment prints must not spoil the JSON
        result = evaluate(trained.policy(), **trained.evaluation_arguments())
    print(json.dumps(result.as_dict()) if trained.options.json else summary(result))
