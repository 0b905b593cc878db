"""Batches as a user's code sees them: one episode's piece for a hook, and the columns of a loop of their own."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from operator import itemgetter
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves, tree_map

from rlpolicy.batch import MASK, Batch, as_batch, for_training, select
from rlpolicy.distributions.masks import MASK_KEY
from rlpolicy.errors import ConfigError

if TYPE_CHECKING:
    from rlpolicy.policy.policy import Policy


@dataclass(frozen=True)
class EpisodePiece:
    """Which episode a piece belongs to.

    Attributes:
        env_index: Its environment.
        is_done: Whether it ends with this piece; if not, the rollout cut it.
        agent: Whose piece it is, in a multi-agent environment.
    """

    env_index: int
    is_done: bool
    agent: Any = None


@dataclass(frozen=True)
class OtherAgents:
    """The `[time, row]` rollouts of every policy in a multi-agent environment, each with its agents."""

    rollouts: Sequence[tuple[Sequence[Any], Batch]]
    own: int
    num_envs: int

    def around(self, row: int, t: int, is_done: bool) -> tuple[dict[Any, Batch], EpisodePiece]:
        """The other agents' pieces of the episode that holds this step of the policy's own rollout."""
        agents, rollout = self.rollouts[self.own]
        env, episode, others = row // (rollout["valid"].shape[1] // self.num_envs), rollout["eps_id"][t, row], {}
        for members, steps in self.rollouts:
            width = steps["valid"].shape[1] // self.num_envs
            in_env = steps.map(itemgetter((slice(None), slice(env * width, (env + 1) * width))))
            in_episode = in_env.map(itemgetter(in_env["valid"] & (in_env["eps_id"] == episode)))
            for index in in_episode["agent_index"].unique().tolist():
                places = (in_episode["agent_index"] == index).nonzero()[:, 0]
                others[members[index]] = in_episode.map(itemgetter(places[in_episode["t"][places].argsort()]))
        agent = agents[int(rollout["agent_index"][t, row])]
        others.pop(agent, None)
        return others, EpisodePiece(env, is_done, agent)


def by_trajectory(
    rollout: Batch,
    hook: Callable[[Batch, dict[Any, Batch], EpisodePiece], Mapping[str, Any]],
    other_agents: OtherAgents | None = None,
) -> Batch:
    """`rollout` with what `hook` makes of each run of valid steps within one episode."""
    result, valid = rollout.map(torch.clone), rollout["valid"].T.tolist()
    for env, ends in enumerate((rollout["terminateds"] | rollout["truncateds"]).T.tolist()):
        start = 0
        for t, ended in enumerate(ends):
            if not valid[env][t]:
                start = t + 1
            elif ended or t == len(ends) - 1:
                place, start = (slice(start, t + 1), env), t + 1
                context = ({}, EpisodePiece(env, ended)) if other_agents is None else other_agents.around(env, t, ended)
                piece = hook(rollout.map(lambda column, place=place: column[place].clone()), *context)  # type: ignore[misc]
                _write(result, place, piece)
    return result


def _write(rollout: Batch, place: tuple[slice, int], piece: Mapping[str, Any]) -> None:
    if not isinstance(piece, Mapping):
        raise ConfigError(f"postprocess_trajectory must return the batch, but it returned {piece!r:.80}.")
    steps, valid = place[0].stop - place[0].start, rollout["valid"]
    for name, column in as_batch(piece).items():
        if any(leaf.shape[:1] != (steps,) for leaf in tree_leaves(column)):
            raise ConfigError(
                f"postprocess_trajectory must keep one row for each of {steps} steps, but {name} has not."
            )
        if name not in rollout:
            rollout[name] = tree_map(lambda x: x.new_zeros(*valid.shape, *x.shape[1:], device=valid.device), column)
        for whole, part in zip(tree_leaves(rollout[name]), tree_leaves(column), strict=True):
            whole[place] = part.to(whole.device)


def stored_batch(policy: "Policy", columns: Mapping[str, Any]) -> Batch:
    """`columns` in the policy's units, on its device.

    A `Batch`, or columns whose observations are tensors, are in those units already. Others are raw: what
    the environment gave and took, in the order of one episode's steps.
    """
    policy.require_spaces()
    if "obs" not in columns:
        raise ConfigError(f"A batch needs the column obs, but it has only: {', '.join(columns)}.")
    if isinstance(columns, Batch) or isinstance(tree_leaves(columns["obs"])[0], Tensor):
        return as_batch(columns).to(policy.device)
    raw, codec = dict(columns), policy.observation_codec
    for name in {"obs", "new_obs"} & set(raw):
        observations = codec.join(raw[name])
        raw[name] = policy.preprocessor.encode(observations, codec.length(observations))
    if (normalized := raw.pop("normalized_actions", None)) is not None or "actions" in raw:
        raw["actions"] = policy.acting_spec.checked_actions(
            raw.get("actions") if normalized is None else normalized, normalized is not None
        )
    mask = raw.pop(MASK_KEY, policy.masks.find(raw["obs"]))
    if mask is not None:
        raw.setdefault(MASK, policy.masks.checked(mask))
    if hasattr(new_mask := policy.masks.find(raw.get("new_obs")), "reshape"):
        raw.setdefault(f"new_{MASK}", new_mask.reshape(len(raw[MASK]), -1) > 0)
    if policy.limited_by and MASK not in raw:
        raise ConfigError(f"This policy acts under masks, so the batch needs the column {MASK}, from extras.")
    first_state = [raw.pop(f"state_in_{index}")[:1] for index in range(len(raw)) if f"state_in_{index}" in raw]
    batch = as_batch(raw)
    batch.update({name: batch[name].bool() for name in (MASK, f"new_{MASK}") if name in batch})
    if not policy.history.is_empty:
        _add_history(policy, batch, [torch.as_tensor(part) for part in first_state])
    return batch.to(policy.device)


def _add_history(policy: "Policy", batch: Batch, state: list[Tensor]) -> None:
    """Replay the steps, from `state` or an episode's start, for what the networks saw at each."""
    if missing := {"actions", "rewards", "new_obs"} - set(batch):
        raise ConfigError(f"A policy with a state needs the columns {sorted(missing)} too, in the order of the steps.")
    spec, history, steps = policy.acting_spec, policy.history, []
    ends = (batch.get("terminateds", ~batch["valid"]).bool() | batch.get("truncateds", ~batch["valid"]).bool()).tolist()
    reward, starts = batch.get("prev_rewards", torch.zeros(1))[:1].float(), not state
    with policy.acting():
        for t, ended in enumerate(ends):
            row = batch.map(lambda column, t=t: column[t : t + 1])  # type: ignore[misc]
            ids = row["agent_ids"] if history.agents else None
            inputs = history.recall(row["obs"], history.initial(row["obs"]) if starts else state, reward, ids)
            state_out = (
                policy.acting_step(tree_map(lambda x: x.to(policy.device), inputs))[1] if history.memory else None
            )
            sent = torch.from_numpy(spec.encode_actions(spec.decode_actions(row["actions"].numpy())))
            state = history.remember(
                inputs, None if state_out is None else state_out.cpu(), sent if history.action_columns else None
            )
            after = history.recall(row["new_obs"], state, row["rewards"].float(), ids)
            steps.append(inputs | {f"new_{k}": v for k, v in after.items()} | {"resets": torch.tensor([starts])})
            reward, starts = row["rewards"].float() * (not ended), ended
    batch.update(tree_map(lambda *rows: torch.cat(rows), *steps))


def in_sequences(batch: Batch, max_seq_len: int) -> Batch:
    """Consecutive rows with memory as `[time, sequence]`, so that gradients flow back through time."""
    if not {"state_in", "new_state_in", "resets"} <= set(batch) or batch["valid"].dim() != 1:
        return batch
    follows = (batch["state_in"][1:] == batch["new_state_in"][:-1]).all(1) | batch["resets"][1:]
    if not follows.all():
        return batch
    storage = for_training(batch.map(lambda column: column.unsqueeze(1)), max_seq_len)
    rows = torch.arange(len(storage["valid"]), device=follows.device)
    return select(storage, rows)
