"""`rlpolicy inspect`: describe recorded data. It imports neither torch nor Lightning, so it starts at once."""

import json
from collections.abc import Sequence
from typing import Any

from rlpolicy.cli.config import read_schema
from rlpolicy.cli.parser import Parser
from rlpolicy.errors import printable
from rlpolicy.formats.reading import DONES, Recording


def _parser() -> Parser:
    parser = Parser("inspect", description="Describe recorded data.")
    add = parser.add_argument
    add("path", nargs="+", help="files, folders (searched recursively) or globs")
    add("--schema", help="the files' names for our columns: a YAML file, or text such as '{rewards: profit}'")
    add("--action_units", choices=("policy", "environment"), help="of continuous actions (default: from the data)")
    add("--dones", choices=DONES, default="auto", help="what an end means where no flag says which kind it is")
    add("--skip_bad_rows", action="store_true", help="leave out and count bad rows, instead of stopping")
    add("--ignore_final_observation", action="store_true", help="trust no observation after an episode's last step")
    add("--json", action="store_true", help="print the figures as one JSON object")
    return parser


def _lines(found: dict[str, Any]) -> list[tuple[str, str]]:
    def spread(values: dict[str, float]) -> str:
        return "mean {mean:,.6g}, standard deviation {std:,.4g}, from {min:,.6g} to {max:,.6g}".format(**values)

    ends = ", ".join(f"{count:,} {kind}" for kind, count in found["ends"].items() if count)
    lines = [("format", f"{found['format']}, {found['files']:,} {'file' if found['files'] == 1 else 'files'}")]
    if found["env_id"]:
        lines.append(("environment", found["env_id"]))
    lines += [("steps", f"{found['steps']:,}"), ("episodes", f"{found['episodes']:,}"), ("ends", ends)]
    lines.append(("returns", spread(found["returns"]) if found["returns"] else "not recorded"))
    lines.append(("lengths", spread(found["lengths"])))
    if found["returns"]:
        lines.append(("reward sum", f"{found['reward_sum']:,.8g}"))
    for name, group in found["groups"].items():
        indent = "  " if name else ""
        if name:
            rewards = f", reward sum {group['reward_sum']:,.8g}" if found["returns"] else ""
            lines.append((name, f"{group['steps']:,} steps in {group['trajectories']:,} trajectories{rewards}"))
        for label, key in (("observations", "observation_space"), ("actions", "action_space")):
            source = " (inferred)" if key in group["inferred"] else ""
            lines.append((indent + label, f"{group[key]:.400}{source}"))
        if group["continuous"]:
            units = f"the {group['action_units']}'s" if group["action_units"] else "unknown"
            lines.append((f"{indent}action units", f"{units} (--action_units changes that)"))
        logged = "action_logp" in group["columns"]
        lines.append((f"{indent}probabilities", "recorded" if logged else "not recorded"))
        if others := [column for column in group["columns"] if column not in ("obs", "actions", "rewards")]:
            lines.append((f"{indent}other columns", f"{', '.join(others):.400}"))
    return lines + [("note", note) for note in found["notes"]]


def run(arguments: Sequence[str]) -> None:
    """Print what the recording holds."""
    # `fit` writes a switch as `--flag true`, so that is accepted here too.
    words = [w for w, before in zip(arguments, ["", *arguments], strict=False) if w != "true" or before[:2] != "--"]
    options = vars(_parser().parse_intermixed_args(words))
    as_json, schema = options.pop("json"), options.pop("schema")
    found = Recording(schema=schema and read_schema(schema), **options).summary()
    if as_json:
        print(json.dumps(found))
        return
    print("\n".join(printable(f"{label:<16} {text}") for label, text in _lines(found)))
