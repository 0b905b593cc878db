"""A policy as one graph that needs no rlpolicy: raw observations in, the likeliest env-ready action out."""

import copy
import importlib.util
import io
import json
import logging
import math
import warnings
from collections.abc import Iterator
from typing import TYPE_CHECKING, Any

import gymnasium as gym
import numpy as np
import torch
from torch import Tensor, nn

from rlpolicy.checkpoints.outputs import EXPORTS, checked_output, whole_file
from rlpolicy.distributions.categorical import masked
from rlpolicy.distributions.masks import MASK_KEY
from rlpolicy.errors import ConfigError
from rlpolicy.networks.normalizers import LARGEST_STORED
from rlpolicy.spaces.choose import leaves_of
from rlpolicy.spaces.keys import picked
from rlpolicy.storage import PathOrUrl

if TYPE_CHECKING:
    from rlpolicy.policy.policy import Policy

EXPORT_VERSION = 1
DEFAULT_OPSET = 18
_ROWS = 3  # of the example; torch would take 0 or 1 for a fixed size

Centred = dict[str, tuple[np.ndarray, np.ndarray]]
"""The origin and the unit of each field that has them, by its path."""


def _refuse_repeats(names: list[str]) -> None:
    if repeated := [name for name in names if names.count(name) > 1]:
        raise ConfigError(f"The export would have two tensors named {repeated[0]!r}. Rename that observation key.")


def _examples(codec: Any, centred: Centred, name: str, *leading: int) -> dict[str, Tensor]:
    """An input for each leaf of an observation, in the type that the environment gives it."""
    prefix = "" if name == "obs" else f"{name}."
    if codec.kind == "nested":
        prefix = f"{name}." if isinstance(codec.space, gym.spaces.Tuple) else prefix
        parts = [_examples(part, centred, f"{prefix}{key}", *leading) for key, part in codec.children.items()]
        _refuse_repeats([label for part in parts for label in part])
        return {label: example for part in parts for label, example in part.items()}
    if codec.kind == "sequence":
        shape = (*leading, codec.max_length)
        items = _examples(codec.item, centred, f"{name}.items", *shape)
        return items | {f"{name}.mask": torch.ones(shape, dtype=torch.bool)}
    # The space of recorded data may say float32 of numbers that need more.
    dtype = np.float64 if codec.path in centred and codec.space.dtype == np.float32 else codec.space.dtype
    return {name: torch.from_numpy(np.ones((*leading, *codec.shape), dtype))}


def _stored(codec: Any, centred: Centred, raw: Iterator[Tensor]) -> Any:
    if codec.kind == "nested":
        return codec.build([_stored(part, centred, raw) for part in codec.children.values()])
    if codec.kind == "sequence":
        return {"items": _stored(codec.item, centred, raw), "mask": next(raw)}
    if codec.dtype is np.int64:
        return next(raw).long() - torch.tensor(codec.start)
    if codec.path in centred:
        origin, unit = (torch.tensor(numbers.reshape(codec.shape)) for numbers in centred[codec.path])
        return ((next(raw).double() - origin) / unit).clamp(-LARGEST_STORED, LARGEST_STORED).float()
    return next(raw) if codec.dtype is np.uint8 else next(raw).float()


def _decoded(codec: Any, name: str, columns: Tensor) -> tuple[dict[str, Tensor], Tensor]:
    """The named env-ready actions, and the same in the policy's units, as `Codec.encode_actions` gives them."""
    if codec.kind == "nested":
        pieces = columns.split([len(part.columns) for part in codec.children.values()], 1)
        parts = [
            _decoded(part, f"{name}.{key}", x) for (key, part), x in zip(codec.children.items(), pieces, strict=True)
        ]
        return {k: v for named, _ in parts for k, v in named.items()}, torch.cat([sent for _, sent in parts], 1)
    if any(codec.columns):
        values, sent = columns.long() + torch.tensor(getattr(codec, "start", 0)).flatten(), columns.float()
    else:
        centre, radius, low, high = map(torch.tensor, (codec.centre, codec.radius, codec.low, codec.high))
        values = columns.double() * radius + centre
        values = torch.minimum(torch.maximum(values.round() if codec.whole else values, low), high)
        sent = ((values - centre) / torch.where(radius > 0, radius, 1)).float()
    dtype = torch.from_numpy(np.zeros(0, codec.space.dtype)).dtype
    return {name: values.to(dtype).reshape(-1, *codec.shape)}, sent


class _Served(nn.Module):
    def __init__(self, policy: "Policy") -> None:
        super().__init__()
        self.policy = policy
        normalizers = policy.preprocessor.normalizers.items()
        self.centred: dict[str, Any] = {
            path: (each.origin, each.unit) for path, each in normalizers if each.origin is not None
        }
        self.codec = policy.acting_codec
        self.examples = _examples(self.codec, self.centred, "obs", _ROWS)
        in_obs = policy.masks.find(policy.blank_observations(1)) is not None
        self.takes_mask = policy.limited_by == "mask" and not in_obs
        observed = list(self.examples)
        if self.takes_mask:
            self.examples[MASK_KEY] = torch.ones(_ROWS, policy.distribution.logits, dtype=torch.bool)
        others = {}
        if policy.use_prev_reward:
            others["prev_reward"] = torch.zeros(_ROWS)
        if policy.team_agents:
            others["agent_id"] = torch.zeros(_ROWS, dtype=torch.int64)
        state = policy.history.initial(picked(self.codec.space, policy.blank_observations(_ROWS)))
        others |= {f"state_in_{index}": part for index, part in enumerate(state)}
        _refuse_repeats([*observed, *others])
        self.examples |= others

    def named_outputs(self, *inputs: Tensor) -> dict[str, Tensor]:
        policy, queue = self.policy, iter(inputs)
        obs = _stored(self.codec, self.centred, queue)
        mask = next(queue) if self.takes_mask else policy.masks.find(obs)
        prev_rewards = next(queue) if policy.use_prev_reward else None
        agent_ids = next(queue) if policy.team_agents else None
        seen = policy.history.recall(obs, list(queue), prev_rewards, agent_ids)
        outputs, state_out = policy.acting_step(seen)
        if mask is not None:
            mask, count = torch.cat(mask, 1) if isinstance(mask, tuple) else mask.flatten(1), policy.distribution.logits
            outputs = torch.cat([masked(outputs[:, :count], mask.bool()), outputs[:, count:]], 1)
        columns = policy.distribution.greedy(outputs).reshape(-1, len(policy.action_columns))
        actions, sent = _decoded(policy.action_codec, "actions", columns)
        state = policy.history.remember(seen, state_out, sent if policy.use_prev_action else None)
        return actions | {f"state_out_{index}": part for index, part in enumerate(state)}

    def forward(self, *inputs: Tensor) -> tuple[Tensor, ...]:
        return tuple(self.named_outputs(*inputs).values())


def _finite(value: Any) -> Any:
    """JSON has no infinity, so an infinite bound becomes null."""
    if isinstance(value, dict):
        return {key: _finite(item) for key, item in value.items()}
    if isinstance(value, list):
        return [_finite(item) for item in value]
    return None if isinstance(value, float) and math.isinf(value) else value


def _categories(policy: "Policy") -> dict[str, Any]:
    """By input or output, the labels that its numbers stand for; for a vector, those of each entry, or null."""
    found = {}
    for leaf in (*leaves_of(policy.acting_codec), *leaves_of(policy.action_codec)):
        if (columns := policy.labels.get(leaf.path)) is not None:
            is_key = leaf.path.startswith("obs.") and isinstance(policy.observation_space, gym.spaces.Dict)
            found[leaf.path.removeprefix("obs.") if is_key else leaf.path] = columns if leaf.shape else columns[0]
    return found


def _rename(graph: Any, names: dict[str, list[str]]) -> None:
    """The exporter would let a key such as `view` collide with a value named after an operator."""
    taken = {*names["inputs"], *names["outputs"]}
    for value in [value for node in graph for value in node.outputs] + list(graph.initializers.values()):
        if value.name in taken:
            value.name = f"{value.name}/inner"
    for value, name in zip([*graph.inputs, *graph.outputs], [*names["inputs"], *names["outputs"]], strict=True):
        value.name = name


def export(policy: "Policy", path: PathOrUrl, opset: int | None) -> dict[str, list[str]]:
    """Write an ONNX file, or without `opset` a `torch.export` one, and return its input and output names."""
    policy.require_spaces()
    if policy.action_tree or policy.limited_by == "tree" or policy.samples_by_itself:
        what = "its own action sampler" if policy.samples_by_itself else "action trees"
        raise ConfigError(f"A policy with {what} cannot be exported as a graph. Serve it with rp.load.")
    if opset is not None and not DEFAULT_OPSET <= opset <= 23:
        raise ConfigError(f"The ONNX opset must be between {DEFAULT_OPSET} and 23, but it is {opset}.")
    if opset is not None and not all(map(importlib.util.find_spec, ("onnx", "onnxscript"))):
        raise ConfigError("Exporting to ONNX needs rlpolicy's onnx extra: pip install onnx onnxscript")
    path = checked_output(path, EXPORTS[".pt2" if opset is None else ".onnx"])
    served = _Served(copy.deepcopy(policy).cpu().float().requires_grad_(False)).eval()
    examples = tuple(served.examples.values())
    names = {"inputs": list(served.examples), "outputs": list(served.named_outputs(*examples))}
    _refuse_repeats(names["inputs"] + names["outputs"])
    spaces = {"observation": served.codec.describe(), "action": policy.action_codec.describe()}
    team = {"agents": list(policy.team_agents)} if policy.team_agents else {}
    wrappers = {"wrappers": list(policy.outside_wrappers)} if policy.outside_wrappers else {}
    categories = {"categories": found} if (found := _categories(policy)) else {}
    described = {**names, "spaces": _finite(spaces), **team, **wrappers, **categories}
    about = json.dumps({"format_version": EXPORT_VERSION, **described})
    if wrappers:
        warnings.warn(
            f"The policy was trained behind the wrappers {wrappers['wrappers']!r:.300}, which are not in the export. "
            "Whatever they do to observations and actions, do it around the exported policy too.",
            stacklevel=3,
        )
    rows = torch.export.Dim("batch")
    shapes = (tuple({0: rows} for _ in examples),)
    logging.getLogger("torch.onnx._internal.exporter._registration").setLevel(logging.ERROR)  # it misses torchvision
    try:
        with whole_file(path) as temporary, warnings.catch_warnings(action="ignore"):
            program = torch.export.export(served, examples, dynamic_shapes=shapes)
            if opset is None:
                content = io.BytesIO()  # torch's own writer aborts the process when a disk is full
                torch.export.save(program, content, extra_files={"rlpolicy": about})
                temporary.write_bytes(content.getbuffer())
            else:
                options: Any = {"dynamic_shapes": shapes, "opset_version": opset, "verbose": False}
                onnx: Any = torch.onnx.export(program, **options)
                _rename(onnx.model.graph, names)
                onnx.model.metadata_props["rlpolicy"] = about
                onnx.save(temporary, external_data=False)
    except OSError as error:
        raise ConfigError(f"Cannot write {path}: {error.strerror or error}. Choose another place.") from None
    except Exception as error:
        reason = " ".join(str(error).split("\n\n")[0].split())[:300]
        raise ConfigError(
            f"The policy cannot be exported as one graph: {reason} Keep its networks to tensor code."
        ) from error
    return names
