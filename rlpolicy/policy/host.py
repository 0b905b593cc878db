"""Acting on the CPU for a policy that trains on a GPU, where a round trip costs more than a small network."""

import copy
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.modules import module as torch_module
from torch.utils._pytree import tree_leaves

from rlpolicy.networks.encoders import SetEncoder, StackEncoder
from rlpolicy.networks.mirror import MIRRORED, fingerprint, is_altered
from rlpolicy.policy.forward import ACTING_MODULES, ForwardModule

_NETWORKS = (*ACTING_MODULES, "critic", "reward_scale")
# A copy of any other type could go out of date unnoticed, through an attribute that is no tensor.
_COPIED = {*MIRRORED, SetEncoder, StackEncoder, nn.ModuleList, nn.ELU, nn.SiLU}
_MAX_WEIGHTS = 2**20
_MAX_PRODUCTS = 2**23  # rows times weights; one core takes about as long for these as a round trip does


class HostCopy:
    """A policy's acting networks on the CPU. Their tensors are views of one, which a single transfer fills.

    Attributes:
        twin: The policy with those networks; `None` if they are large, or not all of known types.
        mirrors: The twin's.
    """

    def __init__(self, policy: Any) -> None:
        self.marks = fingerprint(policy)
        self.twin: Any = None
        networks = nn.ModuleDict({name: policy._modules[name] for name in _NETWORKS if name in policy._modules})
        tensors: list[Tensor] = [*networks.parameters(), *networks.buffers()]
        if not _can_be_copied(policy, networks, tensors):
            return
        floats = [tensor for tensor in tensors if tensor.is_floating_point()]
        sizes = [tensor.numel() for tensor in floats]
        self._flat = torch.empty(sum(sizes), dtype=torch.float32, pin_memory=policy.device.type == "cuda")
        copies = {id(tensor): tensor.cpu() for tensor in tensors if not tensor.is_floating_point()}
        for tensor, piece in zip(floats, self._flat.split(sizes), strict=True):
            view = piece.view(tensor.shape)
            copies[id(tensor)] = nn.Parameter(view, False) if isinstance(tensor, nn.Parameter) else view
        self._sources = [tensor.detach().view(-1) for tensor in floats]
        self.pull()  # a mirror reads some tensors as it is made
        self._weights = sum(p.numel() for name in networks if name != "critic" for p in networks[name].parameters())
        twin: Any = object.__new__(type(policy))
        own = {"_modules": dict(copy.deepcopy(networks, copies)._modules), "_parameters": {}, "_buffers": {}}
        twin.__dict__.update(policy.__dict__, **own)
        twin.__dict__.update(_device=torch.device("cpu"), _marks=[], _host_copy=None, _trainer=None)
        self.twin, self.mirrors = twin, twin.mirrors()

    def __reduce__(self) -> tuple[Any, ...]:
        return type(None), ()  # a copy of the policy makes its own

    def pull(self) -> None:
        """Take the policy's newest weights."""
        self._flat.copy_(torch.cat(self._sources))

    def suits(self, obs: Any) -> bool:
        """Whether the CPU is the quicker place for so many observations."""
        return len(obs if hasattr(obs, "shape") else tree_leaves(obs)[0]) * self._weights <= _MAX_PRODUCTS


def _can_be_copied(policy: Any, networks: nn.ModuleDict, tensors: list[Tensor]) -> bool:
    methods = ("step", "features", "id_features")
    return (
        policy.is_plain()
        and all(getattr(type(policy), name) is getattr(ForwardModule, name) for name in methods)
        and all(type(module) in _COPIED and not is_altered(module) for module in [*networks.modules()][1:])
        and all(t.is_contiguous() and (t.dtype == torch.float32 or not t.is_floating_point()) for t in tensors)
        and sum(tensor.numel() for tensor in tensors) <= _MAX_WEIGHTS
    )


def host_copy(policy: Any) -> HostCopy | None:
    """The copy of a policy that is not on the CPU, with its newest weights; `None` if it must act where it is."""
    if torch_module._global_forward_hooks or torch_module._global_forward_pre_hooks:
        return None
    host = policy.__dict__.get("_host_copy")
    if host is None or host.marks != fingerprint(policy):
        host = policy.__dict__["_host_copy"] = HostCopy(policy)
    elif host.twin is not None:
        host.pull()
    return None if host.twin is None else host
