"""`rlpolicy export`."""

import sys
import warnings

from rlpolicy.arguments import count
from rlpolicy.checkpoints.outputs import EXPORTS, checked_output
from rlpolicy.cli.trained import CheckpointCommand, checkpoint_parser
from rlpolicy.errors import ConfigError
from rlpolicy.multiagent.container import MultiAgent
from rlpolicy.policy.export import DEFAULT_OPSET, export
from rlpolicy.storage import as_path
from rlpolicy.yaml_files import scalar


def run(arguments: list[str]) -> None:
    """Write a checkpoint's policy as a graph."""
    description = "Write a policy as one graph that needs no rlpolicy: raw observations in, actions out."
    parser = checkpoint_parser("export", "--output policy.onnx [options]", description)
    parser.add_argument(
        "--output", default="policy.onnx", help="A name that ends in .onnx, or in .pt2 for torch.export."
    )
    parser.add_argument("--opset", type=scalar, default=DEFAULT_OPSET, help="The ONNX operator set: %(default)s.")
    command = CheckpointCommand(parser, arguments)
    path = as_path(command.options.output)
    if path.suffix not in EXPORTS:
        raise ConfigError(f"--output must end in .onnx, or in .pt2 for torch.export, but it is {path}.")
    opset = count("opset", command.options.opset) if path.suffix == ".onnx" else None
    policy = command.policy()
    members = policy.built() if isinstance(policy, MultiAgent) else {"": policy}
    files = [path if len(members) == 1 else path.with_name(f"{path.stem}.{name}{path.suffix}") for name in members]
    for file in files:  # so that none is written if one is refused
        checked_output(file, EXPORTS[path.suffix])
    for file, member in zip(files, members.values(), strict=True):
        with warnings.catch_warnings(record=True, action="always", category=UserWarning) as caught:
            names = export(member, file, opset)
        for warning in caught:
            print(f"warning: {warning.message}", file=sys.stderr)
        print(f"Wrote {file}. Inputs: {', '.join(names['inputs'])}. Outputs: {', '.join(names['outputs'])}.")
