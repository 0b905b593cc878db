"""How much memory there is, and how much a replay buffer needs."""

import math
import os
from functools import partial
from pathlib import Path
from typing import Any

import torch

from rlpolicy.envs.layers import stacked_frames
from rlpolicy.envs.vector import PlainEnvs


def host_memory() -> float:
    """The bytes that this process may use: the machine's, or its container's limit if that is lower."""
    memory = os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES") if hasattr(os, "sysconf") else math.inf
    try:
        return min(memory, int(Path("/sys/fs/cgroup/memory.max").read_text()))
    except (OSError, ValueError):
        return memory


def wrapper_frames(envs: Any) -> int:
    """How many frames a `FrameStackObservation` stacks, if it has the last word on observations; else 1."""
    return envs.apply(partial(stacked_frames, seen=envs.observations.space))[0] if isinstance(envs, PlainEnvs) else 1


def slot_bytes(policy: Any, wrapped_frames: int, prioritized: bool) -> int:
    """One slot of a policy's buffer: a frame, an action, a mask, the memory's state, and the small columns."""
    history, frame = policy.history, policy.observation_codec.allocate(1).nbytes // wrapped_frames
    state = 4 * (sum(history.memory) + history.action_columns + history.uses_reward)
    return frame + 8 * len(policy.action_columns) + policy.distribution.logits + state + 12 + 9 * prioritized


def place_for(needed: int, device: torch.device) -> torch.device:
    """The training device, if a buffer would leave it half of its free memory; else the CPU."""
    fits = device.type == "cuda" and needed < torch.cuda.mem_get_info(device)[0] / 2
    return device if fits else torch.device("cpu")
