"""`rlpolicy check`."""

import json
import sys
from contextlib import redirect_stdout

from rlpolicy.cli.parser import Parser, parse_command
from rlpolicy.errors import ConfigError, EnvError
from rlpolicy.evaluation.checking import MAX_EPISODE_STEPS, STEPS, check_env
from rlpolicy.yaml_files import scalar

_DATA_OPTIONS = {
    "env_kwargs": "Arguments of the environment: --data.env_kwargs.NAME VALUE.",
    "wrappers": "Wrappers, as for fit.",
    "observation_keys": "The keys of a Dict observation to keep.",
    "max_entities": "The most entities in a Sequence observation.",
    "num_envs": "That of the training. With 1, no second copy is built.",
}


def run(arguments: list[str]) -> None:
    """Try an environment. A fault gives the exit status 1."""
    parser = Parser(
        "check",
        usage="rlpolicy check ENV [--json] [options]",
        description="Take random legal actions in an environment, and report its spaces, values, speed and faults.",
    )
    add = parser.add_argument
    add("name", nargs="?", metavar="ENV", help="A Gymnasium or PettingZoo id, or your own class as my_env.py:Name.")
    add("--data.env", "--env", metavar="ENV", help="The same, as fit spells it.")
    add("-c", "--config", metavar="FILE", help="A config of fit, to take the environment from.")
    for name, text in _DATA_OPTIONS.items():
        add(f"--data.{name}", metavar=name.upper(), help=text)
    add("--model.mask_key", metavar="KEY", help="Where the action mask is, as for fit.")
    steps = "The least number of steps: %(default)s. The last episode is played to its end."
    add("--steps", type=scalar, default=STEPS, help=steps)
    longest = "An episode past this, %(default)s by default, shows that a time limit is missing."
    add("--max_episode_steps", type=scalar, default=MAX_EPISODE_STEPS, help=longest)
    add("--seed_everything", "--seed", metavar="SEED", help="The seed of the environment and of the actions: 0.")
    add("--json", action="store_true", help="Print one JSON object.")
    options, line = parse_command(parser, arguments)
    data = line.settings.get("data", {})
    if (env := options.name or data.get("env")) is None:
        raise ConfigError("Which environment? Write rlpolicy check CartPole-v1, say, or my_env.py:Name.")
    seed, settings = line.flags.get("seed_everything", 0), {name: data.get(name) for name in _DATA_OPTIONS}
    settings["mask_key"] = line.settings.get("model", {}).get("mask_key")
    with redirect_stdout(sys.stderr):  # what an environment prints must not spoil the JSON
        report = check_env(env, options.steps, seed, max_episode_steps=options.max_episode_steps, **settings)
    print(json.dumps(report.as_dict(), allow_nan=False) if options.json else report, flush=True)
    if not report.ok:
        raise EnvError(f"{report.env} has {len(report.faults)} {'fault' if len(report.faults) == 1 else 'faults'}.")
