"""The members of a `MultiAgent`: who they are, whom they play, and how they are saved."""

import re
import warnings
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import asdict
from typing import Any

import gymnasium as gym
from torch import nn

from rlpolicy.checkpoints.files import read_checkpoint
from rlpolicy.checkpoints.format import KEY, section_of
from rlpolicy.errors import CheckpointError, ConfigError, did_you_mean
from rlpolicy.multiagent.mapping import AgentMapping, Lineup
from rlpolicy.multiagent.opponents import Opponent, PastVersions, Scripted, required_arguments
from rlpolicy.multiagent.specs import Member, member_from, saved_form, specs_from
from rlpolicy.policy.mapping import PolicyGroup, PolicyMapping
from rlpolicy.policy.policy import Policy
from rlpolicy.policy.statistics import Counters
from rlpolicy.restoring import restore
from rlpolicy.spaces.agents import AgentSpaces, listed


class MembersModule(Policy):
    """The half of `MultiAgent` that does not train.

    Attributes:
        policies: The members, by name.
        learning: The names of those that learn in this iteration.
    """

    def __init__(
        self,
        policies: Mapping[str, Any],
        mapping: Lineup | Sequence[Lineup] | None,
        policies_to_train: Collection[str] | Callable[..., bool] | None,
        max_retraces: int | None,
    ) -> None:
        Policy.__init__(self, max_retraces=max_retraces)  # without super(), Lightning does not copy the members
        if not (isinstance(policies, Mapping) and policies):
            raise ConfigError(f"policies must be like {{hunter: PPO, prey: random}}, but it is {policies!r:.100}.")
        self.policies: Any = nn.ModuleDict()
        for name, spec in sorted(((str(key), spec) for key, spec in policies.items()), key=lambda pair: pair[0]):
            if not re.fullmatch(r"[\w-]+", name):
                raise ConfigError(f"A policy's name may have letters, digits, _ and - only, but one is {name!r}.")
            self.policies._modules[name] = self._checked(name, member_from(name, spec))  # `train` is a fair name too
        for name, pool in self._of_kind(PastVersions).items():
            if pool.of not in self.networks():
                raise ConfigError(f"{name} holds past versions of {pool.of!r}, not one of: {listed(self.networks())}.")
        self.mapping = AgentMapping(mapping, list(self.policies))
        self.__dict__["policies_to_train"] = self._checked_names(policies_to_train)
        self._playing: set[str] | None = None
        self._learned: set[str] = set()  # those that a function has chosen so far
        self._stand_ins: dict[tuple[str, str], Opponent] = {}
        self.learning = self.choose_learners()
        self.hparams.clear()
        self.hparams.update(self.describe_call()["init_args"])
        self._hparams_initial = dict(self.hparams)

    def _checked(self, name: str, member: Member) -> Member:
        if isinstance(member, MembersModule):
            raise ConfigError(f"{name} is a MultiAgent itself. Give one of its policies.")
        if twins := [other for other, known in self.policies.items() if known is member]:
            raise ConfigError(f"{twins[0]} and {name} are one object. To share it, map both agents to one name.")
        return member

    def _checked_names(self, names: Any) -> Any:
        if names is None or callable(names):
            return names
        if not isinstance(names, list | tuple | set | frozenset | str):
            raise ConfigError(f"policies_to_train must be a list of names or a function, but it is {names!r}.")
        names = [names] if isinstance(names, str) else sorted(map(str, names))
        for name in names:
            if name not in self.policies:
                raise ConfigError(
                    f"policies_to_train names {name!r}, which is not one of: {listed(self.policies)}."
                    f"{did_you_mean(name, self.policies)}"
                )
            if name not in self.networks():
                raise ConfigError(f"policies_to_train names {name!r}, which is an opponent with nothing to learn.")
        return names

    def _of_kind(self, kind: type) -> dict[str, Any]:
        return {name: member for name, member in self.policies.items() if isinstance(member, kind)}

    def networks(self) -> dict[str, Policy]:
        """The members that have weights of their own."""
        return {name: member for name, member in self._of_kind(Policy).items() if not isinstance(member, Opponent)}

    def built(self) -> dict[str, Policy]:
        """Those of `networks` that know their spaces."""
        return {name: policy for name, policy in self.networks().items() if policy.observation_space is not None}

    def choose_learners(self) -> list[str]:
        """Those that play and that `policies_to_train` picks now."""
        rule = self.__dict__["policies_to_train"]
        names = [name for name in self.networks() if self._playing is None or name in self._playing]
        if callable(rule):  # RLlib's takes a batch as well
            return [name for name in names if rule(name, *[None] * (required_arguments(rule) - 1))]
        return [name for name in names if rule is None or name in rule]

    def current_learners(self) -> dict[str, Policy]:
        return {name: self.policies[name] for name in self.learning}

    def learner_names(self) -> list[str]:
        return sorted(self._learned.union(self.learning))

    def only_policy(self, name: str | None = None) -> Policy:
        choices = self.built()
        if name is None and len(candidates := self.learning or list(choices)) == 1:
            name = candidates[0]
        if name not in choices:
            start = "There are several policies" if name is None else f"There is no trained policy {name!r}"
            raise ConfigError(f"{start}. Name one as policy, from: {listed(choices)}.")
        return choices[str(name)]

    @property
    def reads_state(self) -> bool:  # type: ignore[override]
        """Whether any member's critic reads the global state."""
        return any(policy.reads_state for policy in self.networks().values())

    def set_spaces(self, observation_space: gym.Space[Any], action_space: gym.Space[Any], source: str = "") -> None:
        raise ConfigError("A MultiAgent needs a PettingZoo environment. For one agent, use one of its policies.")

    def require_spaces(self) -> None:
        named = {name for lineup in self.mapping.lineups if isinstance(lineup, dict) for name in lineup.values()}
        needed = set(self.networks()) & (set(self.policies) if self._playing is None else self._playing | named)
        if unbuilt := needed - set(self.built()):
            raise ConfigError(f"{listed(sorted(unbuilt))} has no networks yet. Fit it, or load it from a checkpoint.")

    def cast_agents(self, roster: AgentSpaces) -> PolicyMapping:
        lineups = self.mapping.resolve(roster.agents)
        playing = {name for lineup in lineups for name in lineup.values()}
        members = self._of_kind(Policy).items()
        named = {name: policy.mask_key for name, policy in members if isinstance(policy.mask_key, str)}
        mask_keys = {agent: named[name] for lineup in lineups for agent, name in lineup.items() if name in named}
        parts: list[PolicyGroup] = []
        for name in sorted(playing, key=lambda name: (isinstance(self.policies[name], PastVersions), name)):
            agents = [agent for agent in roster.agents if any(lineup[agent] == name for lineup in lineups)]
            parts += self._parts_of(name, roster, agents, mask_keys)
        places = {(part.name, agent): index for index, part in enumerate(parts) for agent in part.agents}
        return PolicyMapping(parts, [{agent: places[name, agent] for agent, name in one.items()} for one in lineups])

    def take_casting(self, casting: PolicyMapping, roster: AgentSpaces) -> None:
        playing = {part.name for part in casting.parts}
        if playing != self._playing and (idle := sorted(set(self.policies) - playing)):
            warnings.warn(f"mapping gives no agent to {listed(idle)}, which will not act or learn.", stacklevel=1)
        self._playing = playing
        self.learning = self.choose_learners()
        super().take_casting(casting, roster)

    def _parts_of(
        self, name: str, roster: AgentSpaces, agents: list[Any], mask_keys: dict[Any, str]
    ) -> list[PolicyGroup]:
        member = self.policies[name]
        if isinstance(member, Scripted) and member.is_missing:
            raise ConfigError(
                f"A checkpoint cannot hold the function of the scripted policy {name!r}. Give it again: to rp.load as "
                f"policies={{{name!r}: function}}, or as --model.policies.{name}.script module:function."
            )
        if isinstance(member, Opponent):
            parts = member.parts_for(name, roster, agents, mask_keys)
            self._stand_ins |= {(name, str(agent)): part.policy for part in parts for agent in part.agents}
            return parts
        if isinstance(member, PastVersions):
            if member.of not in self.built():
                raise ConfigError(f"{name} holds past versions of {member.of}, but mapping gives that no agent.")
            member.bind(self.policies[member.of])
            member = member.player
        try:
            return [PolicyGroup(name, member, member.set_agents(roster, agents, "one policy"))]
        except ConfigError as error:
            raise ConfigError(f"In the policy {name!r}: {error}") from error

    def policy_of(self, agent: Any) -> Policy:
        """The policy that plays `agent`; with several line-ups, one that learns if there is such."""
        names = self.mapping.names_of(agent)
        name = next((name for name in names if name in self.learning), names[0])
        member = self.policies[name]
        if isinstance(member, PastVersions):
            self.policies[member.of].require_spaces()
            member.bind(self.policies[member.of])
            return member.player
        stand_in = self._stand_ins.get((name, str(agent)), member)
        return member if isinstance(member, Scripted) and stand_in.scripted_by is not member.scripted_by else stand_in

    def describe_call(self) -> dict[str, Any]:
        call = super().describe_call()
        rule = self.__dict__["policies_to_train"]
        own = {
            "policies": {name: saved_form(member) for name, member in self.policies.items()},
            "mapping": self.mapping.as_plain(),
            "policies_to_train": list(self.learning) if callable(rule) else rule,
        }
        return call | {"init_args": call["init_args"] | own, "unsaved": [n for n in call["unsaved"] if n not in own]}

    def checkpoint_section(self) -> dict[str, Any]:
        opponents: dict[int, dict[str, Any]] = {}
        for (name, agent), player in self._stand_ins.items():
            entry = opponents.setdefault(id(player), player.checkpoint_section() | {"name": name, "agents": []})
            entry["agents"].append(agent)
        return {
            "policy": self.describe_call(),
            "spaces": {"observation": {}, "action": {}},
            "counters": asdict(self.counters),
            "members": {name: policy.checkpoint_section() for name, policy in self.built().items()},
            "opponents": list(opponents.values()),
            "playing": sorted(self._playing or ()),
            "learned": sorted(self._learned),
        }

    def take_description(self, section: Mapping[str, Any]) -> None:
        if "members" not in section:
            raise CheckpointError("The checkpoint holds one policy. Make it a member, as {checkpoint: PATH}.")
        for name, description in section["members"].items():
            if name not in self.networks():
                raise CheckpointError(f"The checkpoint has weights for {name!r}. Leave that policy as it was.")
            self.policies[name].take_description({"data": section.get("data", {})} | description)
        for pool in self._of_kind(PastVersions).values():
            if pool.of in self.built():
                pool.versions = nn.ModuleList()  # the checkpoint may have had that policy's networks built anew
                pool.bind(self.policies[pool.of])
        for description in section["opponents"]:
            if isinstance(member := dict(self.policies).get(description["name"]), Opponent):
                (player := member.blank_copy()).take_description(description)
                self._stand_ins |= {(description["name"], agent): player for agent in description["agents"]}
        self.counters, rule = Counters(**section["counters"]), self.__dict__["policies_to_train"]
        if callable(rule) or rule == section["policy"]["init_args"].get("policies_to_train"):
            self._learned = set(section.get("learned", ())) & set(self.policies)
        if self._playing is None:
            self._playing = set(section["playing"])

    def restore_from(self, checkpoint: dict[str, Any]) -> None:
        """A member that has its networks already, or needs none, was put in by the user, and stays as it is."""
        section, pools = section_of(checkpoint), self._of_kind(PastVersions)
        kept = {*self.built(), *self._of_kind(Opponent)}
        kept |= {name for name, pool in pools.items() if pool.of in kept}
        forms = section["policy"]["init_args"].get("policies", {})
        if not self.built() and all(saved_form(self.policies[name]) == forms.get(name) for name in kept):
            return super().restore_from(checkpoint)
        for name in kept & set(pools):
            pools[name].bind(self.policies[pools[name].of])
        prefixes = tuple(f"policies.{name}." for name in kept)
        state = {key: value for key, value in checkpoint["state_dict"].items() if not key.startswith(prefixes)}
        state |= {key: value for key, value in self.state_dict().items() if key.startswith(prefixes)}
        members = {name: value for name, value in section.get("members", {}).items() if name not in kept}
        return super().restore_from({KEY: section | {"members": members}, "state_dict": state})

    @classmethod
    def load_from_checkpoint(cls, checkpoint_path: Any, map_location: Any = None, **overrides: Any) -> Any:  # type: ignore[override]
        """`rp.load`. Lightning's own would pass the file's words to the constructor, which imports what they name."""
        policy = restore(read_checkpoint(checkpoint_path), cls, overrides)
        return policy if map_location is None else policy.to(map_location)

    @classmethod
    def arguments_from(cls, saved: Mapping[str, Any], overrides: Mapping[str, Any]) -> dict[str, Any]:
        policies = specs_from(saved["init_args"].get("policies"), overrides.get("policies"))
        return super().arguments_from(saved, overrides) | {"policies": policies}
