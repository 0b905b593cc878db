"""The acting step of a policy with a history (memory, previous actions, agent ids), in numpy."""

from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
from torch import Tensor
from torch.utils._pytree import tree_map

from rlpolicy.networks.mirror import mirror
from rlpolicy.policy.forward import ForwardModule

StepFunction = Callable[[Mapping[str, Any]], tuple[np.ndarray, np.ndarray | None]]


def step_mirror(policy: Any) -> StepFunction | None:
    """`policy.step` on views of its CPU weights; `None` if the policy changes a part, or has one with no mirror."""
    methods = ("step", "features", "id_features")
    is_changed = any(
        getattr(getattr(policy, name), "__func__", None) is not getattr(ForwardModule, name) for name in methods
    )
    if is_changed or not policy.is_plain():
        return None
    names = (
        ["encoder", "actor"] + ["action_features"] * policy.use_prev_action + ["memory"] * bool(policy.history.memory)
    )
    parts: dict[str, Any] = {name: mirror(getattr(policy, name)) for name in names}
    if None in parts.values():
        return None
    ids = np.eye(len(policy.team_agents or ()), dtype=np.float32)

    def step(inputs: Mapping[str, Any]) -> tuple[np.ndarray, np.ndarray | None]:
        obs, state = inputs["obs"], None
        features = [parts["encoder"](obs.numpy() if isinstance(obs, Tensor) else tree_map(Tensor.numpy, obs))]
        if "prev_actions" in inputs:
            features.append(parts["action_features"](inputs["prev_actions"].numpy()))
        if "prev_rewards" in inputs:
            rewards = inputs["prev_rewards"].numpy()[:, None]
            features.append(np.sign(rewards) * np.log(np.abs(rewards) + 1))
        if "agent_ids" in inputs:
            features.append(ids[inputs["agent_ids"].numpy()])
        if "memory" in parts:
            state = parts["memory"]((np.concatenate(features, 1), inputs["state_in"].numpy()))
            features.append(state[:, : policy.history.memory[0]])
        return parts["actor"](np.concatenate(features, 1)), state

    return step
