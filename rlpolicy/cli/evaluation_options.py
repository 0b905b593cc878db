"""The Trainer's options that say where to evaluate. They are untyped, so the parser imports nothing they name."""

from typing import Any

from rlpolicy.cli.scenario_files import read_scenarios
from rlpolicy.envs.factory import are_known_wrappers, is_known_env
from rlpolicy.errors import CheckpointError, ConfigError

EVAL_OPTIONS = {
    "eval_env": "Evaluate in this environment, in place of the training one and its env_kwargs.",
    "eval_env_kwargs": "Arguments of eval_env; without one, changes to those of the training environment: "
    "--trainer.eval_env_kwargs.NAME VALUE.",
    "eval_wrappers": "Wrappers in place of the training environment's.",
    "eval_scenarios": "The episodes of each evaluation: a YAML, JSON or CSV file, or a list such as [1,2,3].",
    "best_metric": "What chooses best.ckpt: return, length or a key of data.episode_metrics. Null means return.",
}


def take_evaluation(trainer: dict[str, Any]) -> dict[str, Any]:
    """Remove these options from the Trainer's. A file of scenarios is read, so that the run's config holds them."""
    options = {name: trainer.pop(name, None) for name in EVAL_OPTIONS}
    return options | {"eval_scenarios": read_scenarios(options["eval_scenarios"])}


def names_own_code(trainer: dict[str, Any]) -> list[str]:
    """Those of the options that would import anything but Gymnasium and the known packages."""
    env, wrappers = trainer.get("eval_env"), trainer.get("eval_wrappers")
    is_known = {"eval_env": env is None or is_known_env(env), "eval_wrappers": are_known_wrappers(wrappers)}
    return [name for name in is_known if not is_known[name]]


def take_saved_evaluation(saved: dict[str, Any], given: dict[str, Any]) -> dict[str, Any]:
    """Remove these options from a checkpoint's `saved` ones, and return those that may go under the `given` ones."""
    options = {name: saved.pop(name) for name in EVAL_OPTIONS if name in saved}
    if isinstance(options.get("eval_scenarios"), str):  # a run saves the list, and never the name of a file to read
        raise CheckpointError("The checkpoint's eval_scenarios are damaged. Use an earlier one.")
    if given.get("eval_env", options.get("eval_env")) != options.get("eval_env"):
        options.pop("eval_env_kwargs", None)  # they were another environment's
    options = {name: value for name, value in options.items() if name not in given or name == "eval_env_kwargs"}
    for name in names_own_code(options):
        raise ConfigError(
            f"The checkpoint sets trainer.{name} to {options[name]!r:.200}. A file may not choose code to import. "
            f"If you trust it, give --trainer.{name} again, or the run's config.yaml as --config."
        )
    return options
