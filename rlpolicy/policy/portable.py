"""Sending a policy to a runner process: its numpy parts alone where those are all that it acts with, else whole."""

import io
import pickle
from dataclasses import dataclass
from types import SimpleNamespace
from typing import Any

import cloudpickle  # type: ignore[import-untyped]
import numpy as np

from rlpolicy.errors import ConfigError
from rlpolicy.policy import behaviours
from rlpolicy.policy.actor import Actor
from rlpolicy.policy.pool import Versions
from rlpolicy.policy.script import Script, ScriptActor
from rlpolicy.policy.spec import ActingSpec

_NUMPY_MODULES = (behaviours.__name__, "rlpolicy.distributions.draws")


@dataclass(frozen=True)
class NumpyPolicy:
    """An `ActorSource` that needs no torch."""

    acting_spec: ActingSpec
    backend: Any
    exploration: behaviours.Behaviour
    script: Script | None

    def acting_backend(self) -> Any:
        """The model's numpy functions."""
        return self.backend

    def acting_exploration(self) -> behaviours.Behaviour:
        """The exploration as it was when this was sent."""
        return self.exploration

    def new_actor(self, explore: bool, agents: Any = None) -> Actor:
        """As `Policy.new_actor`."""
        return Actor(self, explore, agents) if self.script is None else ScriptActor(self, self.script)


@dataclass(frozen=True)
class _Cast:
    """A `Preprocessor` that measures no feature from an origin."""

    codec: Any
    is_centred = False

    def __call__(self, raw: Any, codec: Any = None) -> Any:
        codec = codec or self.codec
        if codec.kind == "nested":
            return codec.build([self(raw[key], child) for key, child in codec.children.items()])
        if codec.kind == "sequence":
            return {"items": self(raw["items"], codec.item), "mask": raw["mask"]}
        return raw.astype(codec.dtype, copy=False)


class _NeedsTorch(Exception):
    pass


def _numpy_part(module: Any) -> Any:
    """A built-in family or exploration as an object of its first base, which has all its numpy methods."""
    base = type(module).__bases__[0]
    if base.__module__ not in _NUMPY_MODULES or any(module._parameters):
        raise _NeedsTorch
    part = base()
    plain = np.ndarray | int | float | str | list | tuple
    vars(part).update({name: value for name, value in vars(module).items() if isinstance(value, plain)})
    for name, child in module.named_children():  # each is a schedule or a family
        setattr(part, name, SimpleNamespace(value=child.value) if hasattr(child, "value") else _numpy_part(child))
    return part


def _numpy_policy(actor: Actor) -> NumpyPolicy:
    spec, script = actor.spec, actor.script if type(actor) is ScriptActor else None
    if spec.preprocessor.is_centred or (script is None and (type(actor) is not Actor or actor.needs_torch)):
        raise _NeedsTorch
    parts: dict[str, Any] = {"distribution": _numpy_part(spec.distribution), "device": None, "dtype": None}
    parts["preprocessor"] = _Cast(spec.preprocessor.codec)
    backend = SimpleNamespace(outputs=actor.backend.outputs, step=actor.backend.step, cpu_copy=None, head=None)
    return NumpyPolicy(spec._replace(**parts), backend, _numpy_part(actor.source.acting_exploration()), script)


class _CpuPickler(cloudpickle.Pickler):
    """Takes tensors to the CPU, each without the storage that it may be a view of, and leaves optimizers out."""

    def reducer_override(self, obj: Any) -> Any:
        import torch

        if isinstance(obj, torch.optim.Optimizer):
            return type(None), ()
        if type(obj) is torch.nn.Parameter:
            return torch.nn.Parameter, (obj.detach(), False)
        if type(obj) is torch.Tensor:
            return obj.detach().to("cpu", copy=True).__reduce_ex__(pickle.HIGHEST_PROTOCOL)
        return super().reducer_override(obj)


def pickle_policy(actor: Actor) -> bytes:
    """What an actor that has just synced plays for, with today's weights."""
    if actor.pool is not None:
        players = [pickle_policy(player.new_actor(actor.explore)) for player in actor.pool.versions.players]
        return pickle.dumps(actor.pool.versions._replace(players=players))
    try:
        try:
            return cloudpickle.dumps(_numpy_policy(actor))
        except _NeedsTorch:
            stream = io.BytesIO()
            _CpuPickler(stream).dump(actor.source)
            return stream.getvalue()
    except (TypeError, pickle.PicklingError, AttributeError) as error:
        raise ConfigError(
            f"{actor.spec.name} cannot be sent to a runner, because pickle refuses it: {error}. Leave that attribute "
            "out in the policy's __getstate__, or use vectorization 'workers'."
        ) from error


def unpickle_policy(data: bytes) -> Any:
    """The inverse of `pickle_policy`, ready to act: a `NumpyPolicy`, a `Policy`, or `Versions` of those."""
    policy = pickle.loads(data)
    if isinstance(policy, Versions):
        return policy._replace(players=list(map(unpickle_policy, policy.players)))
    if isinstance(policy, NumpyPolicy):
        return policy
    import torch

    torch.set_grad_enabled(False)
    return policy.cpu().eval()
