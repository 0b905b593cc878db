"""A collector between two rollouts, as plain data. The keys below are part of the checkpoint's format."""

from collections.abc import Iterator
from typing import Any

import numpy as np
import torch
from torch.utils._pytree import tree_leaves

from rlpolicy.collect.agent_collector import AgentCollector
from rlpolicy.collect.old import Collector
from rlpolicy.data.resuming import say_in_doubt
from rlpolicy.envs.snapshot import NotRestored, follow_diary, read_diary, unrestored_attribute
from rlpolicy.errors import EnvError
from rlpolicy.packing import packed, packed_where_possible, unpacked
from rlpolicy.spaces.nested import as_tree

# Each stored name, with the attribute that it is.
_ACTOR = {"state": "state", "prev_rewards": "prev_rewards", "starts": "_starts", "noise": "_exploration_state"}
_SEATS = {"due": "due", "open": "is_open", "paid": "paid", "mask": "mask", "new": "_is_new"}
_SEATS |= {"last_paid": "_last_paid", "limit": "_limit"}
_MATCH = {"episodes": "episodes", "lengths": "lengths", "returns": "_returns"}
_LEDGER = {"moves": "_moves", "latest_move": "_latest_move"}


def _parts(collector: Collector | AgentCollector) -> Iterator[tuple[str, Any, dict[str, str]]]:
    """Each object that remembers something of the unfinished episodes, with its stored name and attributes."""
    yield "collector", collector, {"steps": "_steps_taken"}
    if isinstance(collector, Collector):
        yield "actor", collector._actor, _ACTOR
        yield "tally", collector._tally, {"unfinished": "_unfinished"}
        yield "limits", collector._limits, {"has_seen_a_tree": "has_seen_a_tree"}
        return
    yield "rollouts", collector, {"steps": "_steps_when_taken"}
    yield "match", collector._match, _MATCH
    for index, (ledger, view) in enumerate(zip(collector._ledgers, collector._views, strict=True)):
        name = f"{index}:{ledger.seats.part.name}"
        yield f"{name}/seats", ledger.seats, _SEATS
        yield f"{name}/actor", ledger.seats.actor, _ACTOR
        yield f"{name}/ledger", ledger, _LEDGER
        if view is not None:
            yield f"{name}/team", view, {"latest_actions": "_latest"}


def _observations(collector: Collector | AgentCollector) -> list[np.ndarray]:
    """The arrays of stored observations, which are filled in place."""
    if isinstance(collector, Collector):
        return tree_leaves(as_tree(collector._obs))
    inboxes = [inbox for seats in collector._match.seats for inbox in (seats.obs, seats.finals)]
    inboxes += [] if collector._state is None else [collector._state.now, collector._state.after_step]
    return tree_leaves([as_tree(inbox.values) for inbox in inboxes])


def _metrics(collector: Collector | AgentCollector) -> Any:
    return collector.envs.metrics if isinstance(collector, Collector) else collector._match.metrics


def snapshot(collector: Collector | AgentCollector) -> dict[str, Any]:
    """All that `restore` needs; or the `problem`, if the collector cannot be put back."""
    if collector.is_in_a_rollout:
        return {"problem": "the checkpoint was taken while a rollout was being collected"}
    metrics = _metrics(collector)
    own = {
        "parts": {
            name: {key: getattr(part, a) for key, a in fields.items()} for name, part, fields in _parts(collector)
        },
        "observations": _observations(collector),
        "generator": collector._generator.get_state(),
        "metrics": None if metrics is None else metrics._running,
    }
    infos = [packed_where_possible(x) for x in collector._match._last_infos] if hasattr(collector, "_match") else []
    try:
        diaries, own["notes"] = collector.envs.apply(read_diary), collector.envs.notes()
        if collector.envs.has_lost_episodes():
            return {"problem": "a worker had just been replaced"}
        return packed(own) | {"environments": diaries, "last_infos": infos}
    except (TypeError, EnvError) as error:  # a worker that has died must not cost the weights
        return {"problem": f"the episodes could not be saved: {error}"}


def restore(collector: Collector | AgentCollector, saved: dict[str, Any]) -> None:
    """Put a new collector back. If that fails, the collector and its environments must be started again."""
    if "problem" in saved:
        raise NotRestored(str(saved["problem"]))
    envs, diaries = collector.envs, saved["environments"]
    own = unpacked({name: value for name, value in saved.items() if name != "environments"})
    arrays, parts = _observations(collector), list(_parts(collector))
    if [a.shape for a in arrays] != [a.shape for a in own["observations"]] or len(parts) != len(own["parts"]):
        raise NotRestored("the number of environments, or who plays in them, is another")
    if problem := next(filter(None, envs.apply(follow_diary, diaries)), None):
        raise NotRestored(problem)
    unrestored = next(filter(None, envs.apply(unrestored_attribute, diaries)), None)
    # Each restored environment answers this reset with its present observation and info, masks and trees included.
    if isinstance(collector, Collector):
        collector.envs.reset([0] * envs.count)
    else:
        for env, episode in enumerate(own["parts"]["match"]["episodes"]):
            collector._match.start(env, episode)
        collector._match.settle()
        collector._match._last_infos = own["last_infos"]
    envs.take_notes(own["notes"])
    for array, values in zip(arrays, own["observations"], strict=True):
        array[...] = values
    for name, part, fields in parts:
        for key, attribute in fields.items():
            setattr(part, attribute, own["parts"][name][key])
    is_lone = isinstance(collector, Collector)
    envs.resumed_at = [*map(int, collector._tally._unfinished[1] if is_lone else collector._match.lengths)]  # type: ignore[union-attr]
    collector._generator.set_state(own["generator"].to(torch.uint8))
    if (metrics := _metrics(collector)) is not None and own["metrics"] is not None:
        metrics._running = [{k: v for k, v in one.items() if k in metrics.reductions} for one in own["metrics"]]
    if unrestored is not None:
        say_in_doubt(
            collector.policy.trainer,
            f"{unrestored} is not as it was. If the environment reads it, save it in state_dict and load_state_dict",
        )
