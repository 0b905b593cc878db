"""The buffers of a replay DataModule: opening them, and their place in a checkpoint."""

import itertools
import warnings
from collections.abc import Mapping
from typing import Any

from torch.utils._pytree import tree_leaves

from rlpolicy.checkpoints.replay import BUFFERS, IS_EARLIER
from rlpolicy.data.buffer import ReplayBuffer
from rlpolicy.data.capacity import place_for
from rlpolicy.data.priorities import Priorities
from rlpolicy.data.replay_sizes import ReplaySizes
from rlpolicy.data.resuming import on_first_rank
from rlpolicy.data.sampler import Sampler
from rlpolicy.errors import CheckpointError
from rlpolicy.policy.policy import Policy


class ReplayStore(ReplaySizes):
    """Keeps a buffer and a sampler for each policy that may learn."""

    priority_alpha: float
    save_buffer: bool

    def __init__(self, arguments: Mapping[str, Any]) -> None:
        super().__init__(arguments)
        self.buffers: dict[str, ReplayBuffer] = {}
        self._samplers: dict[str, Sampler] = {}
        self._saved: Mapping[str, Any] | None = None
        self._steps_in_buffers = 0
        self._filled_by: Policy | None = None

    def __getstate__(self) -> dict[str, Any]:
        return super().__getstate__() | {"buffers": {}, "_samplers": {}, "_steps_in_buffers": 0, "_filled_by": None}

    def _open_buffers(self, policy: Policy, draws: int) -> bool:
        """Returns whether each is a checkpoint's, slot for slot."""
        if self._filled_by is not policy or self._saved is not None:
            self.buffers, self._steps_in_buffers, self._filled_by = {}, 0, policy
        length, device = self.buffer_size // self.envs.count, place_for(self.needed_bytes(policy), policy.device)
        saved, self._saved, self._samplers, is_whole = self._saved or {}, None, {}, True
        for name, (member, seats) in self._seats(policy).items():
            if name not in self.buffers:
                frames = self._frames(member)[0]
                priorities = Priorities(seats * length, self.priority_alpha) if self.prioritized else None
                self.buffers[name] = ReplayBuffer(seats, length, frames, frames - 1 + self.burn_in, device, priorities)
            buffer = self.buffers[name]
            try:
                states = _saved_buffers(saved.get(BUFFERS, {}), name, policy.trainer)
                is_whole &= len(states) == 1 and buffer.has_layout_of(states[0]) and IS_EARLIER not in saved
                for state in states:
                    buffer.load_state_dict(state)
                    self._steps_in_buffers = int(saved["steps"])
                    _check_observations(buffer, member, self._frames(member)[1])
            except CheckpointError:
                raise
            except (KeyError, TypeError, IndexError, AttributeError, ValueError) as error:
                raise CheckpointError(f"The saved replay buffer is damaged: {error!r}.") from error
            self._samplers[name] = Sampler(buffer, member, draws, self.minibatch_size, self.n_step, self.burn_in)
        if policy.trainer.ckpt_path and not self._steps_in_buffers:
            warnings.warn(
                "The run goes on with an empty buffer. To get one back, the checkpoint needs save_buffer on, its "
                ".replay file beside it, and the same classes of Trainer and DataModule.",
                stacklevel=1,
            )
        return is_whole

    def state_dict(self) -> dict[str, Any]:
        if not self.save_buffer:
            return super().state_dict()
        if self._saved is not None:
            return dict(self._saved) | super().state_dict()
        buffers = {name: buffer.state_dict() for name, buffer in self.buffers.items()}
        ranks = enumerate(on_first_rank(buffers))
        buffers = {_key(name, rank): state for rank, own in ranks for name, state in own.items()}
        return {"steps": self._steps_in_buffers, BUFFERS: buffers} | super().state_dict()

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        super().load_state_dict(state_dict)
        self._saved = state_dict


def _key(name: str, rank: int) -> str:
    return f"{name}@{rank}" if rank else name


def _saved_buffers(saved: Mapping[str, Any], name: str, trainer: Any) -> list[Any]:
    """This rank's. Fewer ranks than before share all the buffers out, and more take copies."""
    keys = list(itertools.takewhile(saved.__contains__, (_key(name, rank) for rank in itertools.count())))
    return [saved[key] for key in keys[trainer.global_rank % max(len(keys), 1) :: trainer.world_size]]


def _check_observations(buffer: ReplayBuffer, policy: Policy, wrapped_frames: int) -> None:
    if "obs" in buffer.columns:
        saved, own = (
            [leaf[0].numel() for leaf in tree_leaves(obs)]
            for obs in (buffer.columns["obs"], policy.blank_observations(1))
        )
        if [size * wrapped_frames for size in saved] != own:
            raise ValueError("its observations are of another space")
