"""`rlpolicy test`."""

import json
import sys
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, redirect_stdout
from typing import Any, TextIO

from rlpolicy.checkpoints.outputs import TABLE, TRACE, checked_output, whole_file
from rlpolicy.cli.trained import CheckpointCommand, add_episode_options, checkpoint_parser
from rlpolicy.errors import ConfigError, printable
from rlpolicy.evaluation.comparison import Comparison, Difference, compare
from rlpolicy.evaluation.evaluate import evaluate
from rlpolicy.evaluation.games import CONFIDENCE, GameRates
from rlpolicy.evaluation.result import Evaluation
from rlpolicy.storage import AnyPath, as_path


def _shares(rates: GameRates) -> str:
    interval = ""
    if rates.win_interval is not None:
        interval = f" ({CONFIDENCE:.0%} interval {rates.win_interval[0]:.1%} to {rates.win_interval[1]:.1%})"
    return f"won {rates.win_rate:.1%}{interval}, drew {rates.draw_rate:.1%} and lost {rates.loss_rate:.1%}"


def _games(result: Evaluation, rates: GameRates, who: str) -> list[str]:
    """Wins, draws and losses, in all and from each seat."""
    if rates.win_interval is None:
        return [
            f"The {who} won {result.wins}, drew {result.draws} and lost {result.losses} of {rates.distinct_games} "
            "games. There is no win rate, because the other episodes repeat those. For games that differ, use "
            "--explore or --opponent random."
        ]
    seats = [f"  As {seat} it {_shares(own)}." for seat, own in result.seat_rates.items()]
    return [f"The {who} {_shares(rates)} of {rates.distinct_games:,} games.", *seats]


def summary(result: Evaluation, who: str = "policy") -> str:
    """The result in a few sentences."""
    spread = f"{result.std_return:,.0f}" if 100 <= result.std_return < 1e9 else f"{result.std_return:.3g}"
    played, distinct = len(result.returns), result.distinct_episodes
    episodes = f"{played:,} episodes" + (f" ({distinct:,} without repeats)" if distinct < played else "")
    text = (
        f"Mean return {result.mean_return:,.6g} ± {spread} (standard deviation) over {episodes}, "
        f"from {min(result.returns):,.6g} to {max(result.returns):,.6g}. Mean length {result.mean_length:,.6g}."
    )
    lines = [f"{text} {result.capped:,} were cut off at {max(result.lengths):,} steps." if result.capped else text]
    tables = {"Mean return by agent": result.mean_agent_returns, "By policy, for one agent": result.mean_policy_returns}
    for title, means in (tables | {"Episode metrics": result.mean_metrics}).items():
        if means:
            lines.append(f"{title}: {', '.join(f'{name} {mean:,.6g}' for name, mean in means.items())}.")
    if result.rates is not None:
        lines = _games(result, result.rates, who) + lines
    elif result.learner_returns != result.returns:
        lines.append(f"Mean return of the policies that learn: {result.mean_learner_return:,.6g}.")
    return "\n".join(map(printable, lines))


def _interval(name: str, difference: Difference) -> str:
    text = f"  {printable(name)}: {difference.mean:+,.6g}"
    if difference.low is None or difference.high is None:
        return f"{text} (one distinct episode gives no interval)"
    verdict = "higher" if difference.low > 0 else "lower" if difference.high < 0 else "no clear difference"
    return f"{text} ({difference.low:+,.6g} to {difference.high:+,.6g}, {difference.episodes:,} episodes): {verdict}"


def _side_by_side(result: Comparison) -> str:
    lines = [
        f"Policy: {summary(result.policy)}",
        f"Baseline: {summary(result.baseline, 'baseline')}",
        f"Policy minus baseline on the same seeds, with a {result.confidence:.0%} confidence interval:",
        _interval("own return" if result.policy.policy_returns else "return", result.difference),
    ]
    return "\n".join(lines + [_interval(name, difference) for name, difference in result.metrics.items()])


@contextmanager
def _trace_stream(where: AnyPath | str | None, beside_json: bool) -> Iterator[TextIO | None]:
    if where is None or where == "-":
        yield None if where is None else sys.stderr if beside_json else sys.stdout
        return
    with ExitStack() as stack:
        try:
            file = stack.enter_context(whole_file(as_path(where))).open("w", encoding="utf-8")
        except OSError as error:
            raise ConfigError(f"Cannot write {where}: {error.strerror}. Choose another place.") from None
        yield stack.enter_context(file)


def _require_window(episode: int, envs: Any) -> None:
    """An environment draws itself at each step, but one without a window would play on unseen."""
    if "human" not in getattr(envs.built()[0], "metadata", {}).get("render_modes", ()):
        raise ConfigError(
            "--render needs an environment with 'human' in metadata['render_modes']. "
            "`rlpolicy record --video` films one that has 'rgb_array'."
        )


def run(arguments: list[str]) -> None:
    """Evaluate a checkpoint, a baseline, or both."""
    description = (
        "Play episodes with a checkpoint's policy, in the environment that it was trained in. With --baseline too, "
        "both play the same episodes; with --baseline and --env, no checkpoint is needed."
    )
    parser = checkpoint_parser("test", "[--episodes 10] [--baseline WHO] [--json] [options]", description)
    add_episode_options(parser, "The default is 0.")
    parser.add_argument("--json", action="store_true", help="Print one JSON object, with every episode's return.")
    parser.add_argument("--csv", metavar="FILE", help="Write a table with one episode a row.")
    parser.add_argument("--trace", nargs="?", const="-", metavar="FILE", help="List every decision, here or in a file.")
    parser.add_argument("--render", action="store_true", help="Show the episodes in the environment's own window.")
    command = CheckpointCommand(parser, arguments)
    options = command.options
    is_file = options.scenarios is not None and not options.scenarios.startswith("[")
    in_use = [options.scenarios] if is_file else []
    table = None if options.csv is None else checked_output(options.csv, TABLE, in_use)
    where = options.trace
    if where not in (None, "-"):
        where = checked_output(where, TRACE, [] if table is None else [table])
    with _trace_stream(where, options.json) as trace, redirect_stdout(sys.stderr):
        # What an environment prints must not spoil the JSON.
        players = command.players()
        settings: dict[str, Any] = command.evaluation_arguments(players) | {"trace": trace}
        if options.render:
            env_kwargs = (settings["env_kwargs"] or {}) | {"render_mode": "human"}
            settings |= {"env_kwargs": env_kwargs, "vectorization": "sync", "watch": _require_window}
        result = compare(players[0], players[1], **settings) if players[1:] else evaluate(players[0], **settings)
    if options.json:
        print(json.dumps(result.as_dict()))
    else:
        who = "policy" if options.baseline is None else "baseline"
        print(_side_by_side(result) if isinstance(result, Comparison) else summary(result, who))
    if table is not None:
        result.write_csv(table)
