"""What a run says of its data before it trains."""

from collections.abc import Iterator, Mapping

from rlpolicy.data.offline.lessons import PolicyDataset
from rlpolicy.data.offline.source import Source
from rlpolicy.formats.episodes import Origin
from rlpolicy.spaces.agents import listed


def describe(origin: Origin, source: Source, lessons: Mapping[str, PolicyDataset], inferred: bool) -> Iterator[str]:
    """Its size, its spaces and units, and all that was dropped, cut or assumed."""
    steps, episodes = (sum(getattr(one, name) for one in source.groups.values()) for name in ("steps", "episodes"))
    how = f"streamed in {len(source):,} shards" if source.streams else "held in memory"
    held = f"; {source.held_out:,} held out for validation" if source.held_out else ""
    yield f"Data: {steps:,} steps in {episodes:,} episodes ({origin.format}), {how}{held}."
    yield from (f"  {note}" for note in source.notes)
    for name, one in lessons.items():
        policy = one.policy
        if one.agents is not None:
            agents = sorted({f"agent {agent}" + f" of {module}" * bool(module) for agent, module in one.agents})
            yield f"{name or type(policy).__name__} learns from {listed(agents)}."
        yield f"  Observations: {policy.observation_space}"
        yield f"  Actions: {policy.action_space}"
        if not all(policy.action_columns):
            yield f"  Recorded actions are read in the {origin.action_units}'s units (option action_units)."
        if one.unusable:
            yield (
                f"  {one.unusable:,} episodes{' of the first shards' * source.streams} are cut off with no next "
                "observation or mask, so their last step serves only as the next of the one before."
            )
    if inferred:
        yield (
            "The spaces are inferred from the recorded values. A policy fits an environment only if it has that "
            "one's action space, so to test or fine-tune it later, give env or action_space now."
        )
