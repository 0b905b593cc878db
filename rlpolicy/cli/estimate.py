"""`rlpolicy estimate`."""

import json
from contextlib import suppress
from dataclasses import replace
from typing import Any

from rlpolicy.cli.config import read_schema
from rlpolicy.cli.trained import CheckpointCommand, checkpoint_parser
from rlpolicy.errors import ConfigError, RLPolicyError, printable
from rlpolicy.evaluation.estimation import FIT_UPDATES, METHODS, Estimates, estimate
from rlpolicy.formats.reading import Recording
from rlpolicy.yaml_files import scalar

_READING = ("schema", "action_units", "dones")


def _table(result: Estimates) -> str:
    """The estimates, one method a line, and the notes."""
    first = next(iter(result.values()))
    lines = [
        f"Mean discounted return (γ = {result.gamma:g}), from {result.episodes:,} episodes of {result.steps:,} steps.",
        f"As recorded: {first.v_behavior:,.6g} ± {first.v_behavior_std:,.3g} (standard deviation).",
        f"{'method':<30}{'policy':>12}{'change':>12}  {'95% interval':<26}effective episodes",
    ]
    for method, one in result.items():
        interval = "none" if one.ci_low is None else f"{one.ci_low:,.5g} to {one.ci_high:,.5g}"
        size = "" if one.effective_sample_size is None else f"{one.effective_sample_size:,.1f}"
        lines.append(f"{method:<30}{one.v_target:>12,.5g}{one.v_delta:>+12,.5g}  {interval:<26}{size}".rstrip())
    return "\n".join(lines + [printable(note) for note in result.notes])


def _reading(command: CheckpointCommand, paths: list[str]) -> tuple[dict[str, Any], list[str]]:
    """The reader's options, and notes on them. Without a flag, an option is as for the policy's own data."""
    saved, options = command.reading_options(), vars(command.options)
    if saved["prelearner"] and not options["without_prelearner"]:
        raise ConfigError(
            "The run's pre-learner may have changed its observations or rewards, and an estimate applies none. Give "
            "data that is already as the policy saw it, and add --without_prelearner."
        )
    flags = {name: options[name] for name in _READING if options[name] is not None}
    inherited = {name: saved[name] for name in _READING if saved[name] not in (None, "auto") and name not in flags}
    with suppress(RLPolicyError):  # other files may need the schema to be recognised at all
        if inherited and Recording(paths).origin.format == "rlpolicy":  # our own recordings describe themselves
            inherited = {}
    reading = inherited | flags
    notes = [f"The data is read with the run's own {name}, {value!r:.200}." for name, value in inherited.items()]
    return reading | {"schema": read_schema(reading.get("schema"))}, notes


def run(arguments: list[str]) -> None:
    """Estimate a checkpoint's return from recorded episodes."""
    description = "Estimate the return of a checkpoint's policy from recorded episodes, without running it."
    parser = checkpoint_parser("estimate", "--path DATA [--json] [options]", description)
    add = parser.add_argument
    add("--path", nargs="+", metavar="DATA", help="Files, folders or globs of recorded episodes.")
    add("--baseline", metavar="WHO", help="In place of a checkpoint: random, or your own rule as module:function.")
    add("--methods", nargs="+", metavar="NAME", help=f"Some of: {', '.join(METHODS)}. By default all that can be used.")
    add("--gamma", type=scalar, help="The discount; by default the policy's.")
    add("--greedy", action="store_true", help="Estimate the policy that always takes its likeliest action.")
    add("--agent", help="In multi-agent data, whose place the policy takes.")
    add("--fit_updates", type=scalar, default=FIT_UPDATES, help="Gradient updates of each fitted Q: %(default)s.")
    add("--seed_everything", "--seed", metavar="SEED", help="The seed of that fit: 0.")
    add("--schema", help="The files' names of the columns: a YAML file, or '{rewards: profit}'. By default the run's.")
    add("--action_units", help="environment or policy, if the data does not tell.")
    add("--dones", help="What an end means where no flag says: terminated, truncated, time_limit or auto.")
    add("--skip_bad_rows", action="store_true", help="Leave out broken rows, and report their number.")
    add("--without_prelearner", action="store_true", help="The run had a pre-learner, which this data does not need.")
    add("--json", action="store_true", help="Print one JSON object.")
    command = CheckpointCommand(parser, arguments)
    options = command.options
    if not options.path:
        raise ConfigError("Which data? Add --path logs/, say.")
    player, *others = command.players()
    if others:
        raise ConfigError("An estimate is of one player. Give --ckpt_path or --baseline.")
    reading, notes = _reading(command, options.path)
    result = estimate(
        player,
        options.path,
        options.methods,
        gamma=options.gamma,
        greedy=options.greedy,
        agent=options.agent,
        fit_updates=options.fit_updates,
        seed=command.seed,
        skip_bad_rows=options.skip_bad_rows,
        **reading,
    )
    result = replace(result, notes=notes + result.notes)
    print(json.dumps(result.as_dict()) if options.json else _table(result))
