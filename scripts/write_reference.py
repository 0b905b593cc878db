"""Write docs/reference.md from the commands' help and the public names' signatures and docstrings."""

import inspect
import io
import re
from contextlib import redirect_stdout, suppress
from pathlib import Path
from typing import Any

import rlpolicy as rp
from rlpolicy.cli.main import main

ROOT = Path(__file__).resolve().parents[1]

COMMAND_PAGES = {
    "check": "environments.md#checking-one",
    "fit": "cli.md#fit",
    "test": "cli.md#test",
    "export": "export.md#export",
    "record": "evaluation.md#recording",
    "inspect": "formats.md",
    "estimate": "estimation.md",
    "report": "reports.md",
}

# For each section, the pages that explain its names.
SECTIONS = {
    "Algorithms": {
        f"{name.lower()}.md": name
        for name in ("PPO", "DQN", "SAC", "TD3", "MAPPO", "COMA", "BC", "MARWIL", "IQL", "CQL")
    }
    | {"multi-agent.md#several-policies": "MultiAgent PastVersions"},
    "Data": {
        "environments.md": "RolloutDataModule",
        "replay.md": "ReplayDataModule",
        "offline.md#offlinedatamodule": "OfflineDataModule",
        "offline.md#the-pre-learner": "PreLearner",
        "formats.md": "read_episodes Episodes Episode",
        "environments.md#checking-one": "check_env",
    },
    "Training": {
        "cli.md#fit": "Trainer",
        "speed.md#the-fast-path": "FusedStrategy",
        "environments.md#callbacks": "Callback EpisodeResult Rollout",
        "checkpoints.md#loading": "load",
        "checkpoints.md#starting-from-a-checkpoint": "warm_start",
    },
    "Evaluation": {
        "evaluation.md": "evaluate Evaluation",
        "evaluation.md#baselines": "compare Comparison",
        "evaluation.md#recording": "record Decision",
        "estimation.md": "estimate Estimates Estimate OffPolicyEstimation",
        "reports.md": "write_report",
    },
    "Your own algorithm": {
        "policies.md": "Policy",
        "own-algorithm.md#4-from-functions": "build_policy",
        "policies.md#exploration": "Exploration",
        "architecture.md#batches": "Batch masked_mean",
        "ppo.md#the-loss": "lambda_returns",
    },
    "Errors": {"cli.md#errors": "RLPolicyError ConfigError EnvError DataError CheckpointError NonFiniteError"},
}

# Where the docstring's first sentence does not stand by itself.
PURPOSES = {
    "Exploration": "The base of the ways to explore. By itself it samples from the policy's distribution.",
    "PreLearner": "Turns recorded rows into minibatches, in steps that a subclass can override.",
    "lambda_returns": "The λ-returns of `[time, ...]` rewards, which bootstrap at a time limit.",
}

INTRODUCTION = """\
# Reference

Every command, and every name of `import rlpolicy as rp`. A name links to its page. `rlpolicy COMMAND --help` and
Python's `help` describe each argument. An algorithm's `**kwargs` are [those of every policy](policies.md#options), and
the Trainer's are Lightning's. `python scripts/write_reference.py` writes this page from the code.
"""


def help_of(*words: str) -> str:
    with redirect_stdout(io.StringIO()) as printed, suppress(SystemExit):
        main([*words, "--help"])
    return printed.getvalue()


def commands() -> dict[str, str]:
    """What each command does."""
    listed = help_of().partition("commands:\n")[2].partition("\n\n")[0]
    return dict(line.split(maxsplit=1) for line in listed.splitlines())


def usage_of(command: str) -> str:
    """Its first form, on one line whatever the terminal's width."""
    usage = " ".join(help_of(command).partition("\n\n")[0].split()).removeprefix("usage: ")
    return usage.partition(" rlpolicy ")[0].replace(" [-h]", "")


def arguments_of(value: Any) -> str:
    """The signature without types. Classes that only inherit a constructor from elsewhere have none."""
    function = value.__init__ if inspect.isclass(value) else value
    if not (getattr(function, "__module__", "").startswith("rlpolicy") or hasattr(value, "_fields")):
        return ""
    parameters = [p.replace(annotation=p.empty) for p in inspect.signature(value).parameters.values()]
    return f"`{str(inspect.Signature(parameters))[1:-1].replace('=<factory>', '=…')}`"


def purpose_of(value: Any) -> str:
    """The docstring's first sentence."""
    first = " ".join(inspect.cleandoc(value.__doc__).partition("\n\n")[0].split())
    return PURPOSES.get(value.__name__) or re.split(r"(?<=\.) (?=[A-Z`])", first)[0]


def table(title: str, header: list[str], rows: list[list[str]]) -> str:
    lines = ["| " + " | ".join(cell.replace("|", r"\|") for cell in row) + " |" for row in (header, *rows)]
    return "\n".join([f"## {title}\n", lines[0], "|---" * len(header) + "|", *lines[1:], ""])


def reference() -> str:
    placed = [name for pages in SECTIONS.values() for names in pages.values() for name in names.split()]
    if unplaced := set(placed) ^ set(rp.__all__) | set(commands()) ^ set(COMMAND_PAGES):
        raise ValueError(f"Add these to the lists in {Path(__file__).name}, or take them out: {sorted(unplaced)}.")
    rows = []
    for name, purpose in commands().items():
        rows.append([f"[`{name}`]({COMMAND_PAGES[name]})", purpose, f"`{usage_of(name)}`"])
    parts = [INTRODUCTION, table("Commands", ["command", "does", "usage"], rows)]
    for title, pages in SECTIONS.items():
        values = [(name, page, getattr(rp, name)) for page, names in pages.items() for name in names.split()]
        rows = [[f"[`{name}`]({page})", purpose_of(value), arguments_of(value)] for name, page, value in values]
        columns = 3 if any(row[2] for row in rows) else 2
        parts.append(table(title, ["name", "purpose", "arguments"][:columns], [row[:columns] for row in rows]))
    return "\n".join(parts)


if __name__ == "__main__":
    (ROOT / "docs/reference.md").write_text(reference(), encoding="utf-8")
