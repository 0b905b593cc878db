"""Several policies as one LightningModule, with one summed loss and one optimizer."""

import re
import warnings
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import asdict, replace
from typing import Any

import gymnasium as gym
import torch
from lightning.pytorch import LightningDataModule
from lightning.pytorch.core.hooks import ModelHooks
from lightning.pytorch.core.optimizer import _configure_optimizers
from torch import Tensor, nn

from rlpolicy.arguments import required_arguments
from rlpolicy.batch import Batch, joined
from rlpolicy.checkpoints.format import KEY, section_of
from rlpolicy.errors import CheckpointError, ConfigError, did_you_mean
from rlpolicy.multiagent.mapping import TRIAL_EPISODES, AgentMapping, Lineup
from rlpolicy.multiagent.opponents import Opponent, PastVersions, Scripted
from rlpolicy.multiagent.specs import Member, member_from, saved_form, specs_from
from rlpolicy.policy.mapping import EpisodeMapping, PolicyGroup, PolicyMapping, alike
from rlpolicy.policy.policy import Policy
from rlpolicy.policy.serving import act_by_agent
from rlpolicy.policy.statistics import Counters, RolloutStats, Statistics, step_statistics
from rlpolicy.policy.team import TeamBase
from rlpolicy.policy.update import UpdateRule
from rlpolicy.schedules import Schedule
from rlpolicy.spaces.agents import AgentSpaces, listed
from rlpolicy.storage import AnyPath, PathOrUrl, as_path

_LOOP_HOOKS = [
    *(name for name in vars(ModelHooks) if name.startswith(("on_train", "on_fit", "on_before", "on_after"))),
    *("backward", "optimizer_step", "optimizer_zero_grad", "configure_gradient_clipping", "configure_callbacks"),
]


class JointOptimizer(torch.optim.Optimizer):
    """Optimizers of different classes as one, which holds their groups and their state.

    Args:
        members: Each policy's optimizer.
        groups: Their parameter groups, each with its `policy`.
    """

    def __init__(self, members: Mapping[str, torch.optim.Optimizer], groups: list[dict[str, Any]]) -> None:
        super().__init__(groups, {})
        self._members = dict(members)

    def __getstate__(self) -> dict[str, Any]:
        return super().__getstate__() | {"_members": self._members}

    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        """Take each member's step, on the groups and the state as they are now. Loading a checkpoint replaces both."""
        loss = None if closure is None else closure()
        for name, optimizer in self._members.items():
            optimizer.param_groups = [group for group in self.param_groups if group["policy"] == name]
            optimizer.state = self.state
            optimizer.step()
        return loss


class JointUpdateRule(UpdateRule):
    """Gives each member its own groups, clipping and learning rate, and counts its own valid rows.

    Attributes:
        member_rows: The valid rows of each member that learns, in the present minibatch.
        updating: The members that the present minibatches are for.
    """

    policy: "MultiAgent"

    def __init__(self, policy: "MultiAgent") -> None:
        super().__init__(policy)
        self.member_rows: dict[str, Tensor] = {}
        self.updating: list[str] = []

    def trained_groups(self) -> dict[str, list[nn.Parameter]]:
        return self.policy.parameter_groups()

    def activate_groups(self) -> None:
        super().activate_groups()
        self.active = {group: ~flag for group, flag in self.active.items()}  # only the learners' groups are active
        self.member_rows, self.group_rows, self.updating = {}, {}, list(self.policy.learning)
        for name, member in self.policy.current_learners().items():
            member.update_rule.activate_groups()
            flags = member.update_rule.active
            self.member_rows[name] = rows = torch.zeros((), dtype=torch.int64, device=self.policy.device)
            self.active |= {f"{name}/{group}": flag for group, flag in flags.items()}
            self.group_rows |= {f"{name}/{group}": rows for group in flags}
            for key, control in member.update_rule.rate_controls.items():
                groups = [f"{name}/{group}" for group in control.groups]
                self.rate_controls[f"{name}/{key}"] = control._replace(groups=groups)

    def begin_turn(self, names: Sequence[str]) -> None:
        self.updating = list(names)
        for rows in self.member_rows.values():
            rows.zero_()

    def clip_limits(self, gradient_clip_val: float | None = None) -> dict[str, float | None]:
        return {
            f"{name}/{group}": limit
            for name, member in self.policy.current_learners().items()
            for group, limit in member.update_rule.clip_limits(gradient_clip_val).items()
        }

    def row_counts(self) -> dict[str, Tensor]:
        return {f"{name}/rows": rows.clone() for name, rows in self.member_rows.items()}

    def decays(self, group: str) -> bool:
        name, _, own = group.partition("/")
        return self.policy.policies[name].update_rule.decays(own)

    def scheduled_rate(self, group: Mapping[str, Any]) -> float:
        return self.policy.policies[group["policy"]].update_rule.scheduled_rate(group)


class MultiAgent(Policy):
    """Several policies in one multi-agent environment. Each keeps its own options, normalisers and clipping.

    Args:
        policies: Names, each with a policy: PPO, {class_path: PPO, init_args: {...}}, {checkpoint: PATH}, random,
            {script: module:function} or {past: NAME}. From Python, also a policy, a function or a PastVersions.
        mapping: Agents or patterns, each with a policy's name, as in {"adversary_*": hunter}; or a function of the
            agent. With a list of these, episodes take each in turn. A function of the agent and the episode is asked
            in every episode. Null gives agent adversary_0 the policy adversary_0 or adversary.
        policies_to_train: Names, or a function of a name that is asked at every iteration. The others do not change.
            Null trains all that can learn.
        max_retraces: Leave the fast path after tracing the update again so often. Null allows any number.

    Attributes:
        policies: The members, by name.
        learning: The names of those that learn in this iteration.
    """

    update_rule_class = JointUpdateRule
    update_rule: JointUpdateRule
    policies_to_train: Any

    def __init__(
        self,
        policies: Mapping[str, Any],
        mapping: Lineup | Sequence[Lineup] | None = None,
        policies_to_train: Collection[str] | Callable[..., bool] | None = None,
        max_retraces: int | None = 20,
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
        self.__dict__["policies_to_train"] = self._checked_names(policies_to_train)  # a function may be a module
        self._playing: set[str] | None = None
        self._learned: set[str] = set()  # those that a function has chosen so far
        self._stand_ins: dict[tuple[str, str], Policy] = {}
        self.learning = self.choose_learners()
        self.hparams.clear()
        self.hparams.update(self.describe_call()["init_args"])
        self._hparams_initial = dict(self.hparams)
        self.statistics = Statistics(by_policy=True)

    def _checked(self, name: str, member: Member) -> Member:
        if isinstance(member, MultiAgent):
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

    # The members, and which of them learn.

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
        rule = self.policies_to_train
        names = [name for name in self.networks() if self._playing is None or name in self._playing]
        if callable(rule):  # RLlib's takes a batch as well
            return [name for name in names if rule(name, *[None] * (required_arguments(rule) - 1))]
        return [name for name in names if rule is None or name in rule]

    def _choose(self) -> None:
        self.learning = self.choose_learners()
        if not self.learning:
            raise ConfigError("No policy would learn. Check policies_to_train, and that mapping gives those an agent.")

    def current_learners(self) -> dict[str, Policy]:
        return {name: self.policies[name] for name in self.learning}

    def possible_learners(self) -> dict[str, Policy]:
        return self.built() if callable(self.policies_to_train) else self.current_learners()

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

    @property
    def learns_from(self) -> str | None:  # type: ignore[override]
        """What the policies that learn declare. Rollouts can fill replay buffers too, so they come first."""
        kinds = [policy.learns_from for policy in self.current_learners().values()]
        return "rollout" if "rollout" in kinds else next(filter(None, kinds), None)

    # Who plays which agent.

    def set_spaces(self, observation_space: gym.Space[Any], action_space: gym.Space[Any], source: str = "") -> None:
        raise ConfigError(
            "A MultiAgent needs a PettingZoo environment or an rp.MultiAgentEnv. For one agent, use one policy."
        )

    def require_spaces(self) -> None:
        named = {name for lineup in self.mapping.lineups if isinstance(lineup, dict) for name in lineup.values()}
        needed = set(self.networks()) & (set(self.policies) if self._playing is None else self._playing | named)
        if unbuilt := needed - set(self.built()):
            raise ConfigError(f"{listed(sorted(unbuilt))} has no networks yet. Fit it, or load it from a checkpoint.")

    def map_agents(self, spaces: AgentSpaces) -> PolicyMapping:
        lineups = self.mapping.resolve(spaces.agents)
        playing: dict[str, list[Any]] = {}
        for agent in spaces.agents:
            for name in {lineup[agent] for lineup in lineups}:
                playing.setdefault(name, []).append(agent)
        if self.mapping.is_per_episode:
            playing = self._with_like_agents(playing, spaces)
        members = self._of_kind(Policy).items()
        named = {name: policy.mask_key for name, policy in members if isinstance(policy.mask_key, str)}
        mask_keys = {agent: named[name] for lineup in lineups for agent, name in lineup.items() if name in named}
        groups: list[PolicyGroup] = []
        for name in sorted(playing, key=lambda name: (isinstance(self.policies[name], PastVersions), name)):
            groups += self._groups_of(name, spaces, playing[name], mask_keys)
        places = {(group.name, agent): index for index, group in enumerate(groups) for agent in group.agents}
        indexed = [{agent: places[name, agent] for agent, name in lineup.items()} for lineup in lineups]
        if self.mapping.is_per_episode:
            return PolicyMapping(groups, indexed[:1], EpisodeMapping(self.mapping.name_in, places))
        return PolicyMapping(groups, indexed)

    def _with_like_agents(self, playing: dict[str, list[Any]], spaces: AgentSpaces) -> dict[str, list[Any]]:
        """Whom each policy may play in some episode: any agent with the spaces of one that it has been given.

        If all agents are alike, that goes for a policy that has been given none too. A team stays as it is.
        """
        kinds = {agent: index for index, kind in enumerate(alike(spaces, spaces.agents)) for agent in kind}
        result = dict(playing)
        for name, member in self.policies.items():
            if not isinstance(self.policies[member.of] if isinstance(member, PastVersions) else member, TeamBase):
                own = {kinds[agent] for agent in playing.get(name, ())} if any(kinds.values()) else {0}
                result[name] = [agent for agent in spaces.agents if kinds[agent] in own]
        return {name: agents for name, agents in result.items() if agents}

    def adopt_mapping(self, mapping: PolicyMapping, spaces: AgentSpaces) -> None:
        playing = {group.name for group in mapping.groups}
        named = {name for agent in spaces.agents for name in self.mapping.names_of(agent)}
        if playing != self._playing and (idle := sorted(set(self.policies) - named)):
            rest = ", which will not act or learn"
            if self.mapping.is_per_episode:
                rest = f" in episodes 0 to {TRIAL_EPISODES - 1}. A policy acts and learns only once it gets one"
            warnings.warn(f"mapping gives no agent to {listed(idle)}{rest}.", stacklevel=1)
        self._playing = playing
        self.learning = self.choose_learners()
        super().adopt_mapping(mapping, spaces)

    def _groups_of(
        self, name: str, spaces: AgentSpaces, agents: list[Any], mask_keys: dict[Any, str]
    ) -> list[PolicyGroup]:
        member = self.policies[name]
        if isinstance(member, Scripted) and member.is_missing:
            raise ConfigError(
                f"A checkpoint cannot hold the function of the scripted policy {name!r}. Give it again: to rp.load as "
                f"policies={{{name!r}: function}}, or as --model.policies.{name}.script module:function."
            )
        if isinstance(member, Opponent):
            groups = member.groups_for(name, spaces, agents, mask_keys)
            self._stand_ins |= {(name, str(agent)): group.policy for group in groups for agent in group.agents}
            return groups
        versions = member.present_versions if isinstance(member, PastVersions) else None
        if isinstance(member, PastVersions):
            if member.of not in self.built():
                raise ConfigError(f"{name} holds past versions of {member.of}, but mapping gives that no agent.")
            member.bind(self.policies[member.of])
            member = member.player
        try:
            return [PolicyGroup(name, member, member.set_agents(spaces, agents, "one policy"), versions)]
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
            return member.newest
        stand_in = self._stand_ins.get((name, str(agent)), member)
        return member if isinstance(member, Scripted) and stand_in.scripted_by is not member.scripted_by else stand_in

    def take_spaces_of(self, data: LightningDataModule | None) -> None:
        super().take_spaces_of(data)
        self._choose()
        for name, policy in self.possible_learners().items():
            own = [hook for hook in _LOOP_HOOKS if getattr(type(policy), hook) is not getattr(Policy, hook)]
            if own or not policy.automatic_optimization:
                what = f"overrides {own[0]}" if own else "optimizes manually"
                raise ConfigError(
                    f"The policy {name!r} {what}, but Lightning's loop sees only the MultiAgent. "
                    "Move that to a Callback or to a subclass of MultiAgent."
                )

    def setup(self, stage: str) -> None:
        super().setup(stage)
        for policy in self.built().values():
            policy.trainer = self.trainer

    # Learning.

    def configure_optimizers(self) -> Any:
        """The members' optimizers as one. Frozen members are in it too, so that a resumed run may train them."""
        kinds, own, groups = {}, {}, dict[str, list[dict[str, Any]]]()
        for name, policy in self.built().items():
            optimizers, schedulers, _ = _configure_optimizers(policy.configure_optimizers())
            if len(optimizers) == 1 and not schedulers:
                kinds[name] = torch.optim.Adam if type(optimizers[0]) is torch.optim.AdamW else type(optimizers[0])
                own[name] = optimizers[0]
                groups[name] = [
                    group | {"policy": name, "name": f"{name}/{group.get('name', index)}"}
                    for index, group in enumerate(optimizers[0].param_groups)
                ]
        wanted = {kinds.get(name) for name in self.possible_learners()} or {torch.optim.Adam}
        if None in wanted:
            raise ConfigError(
                f"The policies that learn ({listed(self.possible_learners())}) share one optimizer step, so each needs "
                "one optimizer and no scheduler. For a changing rate, give lr as a schedule."
            )
        if len(wanted) > 1:
            return JointOptimizer(own, [group for name in groups for group in groups[name]])
        kind: Any = wanted.pop()
        return kind([group for name in groups if kinds[name] is kind for group in groups[name]])

    def parameter_groups(self) -> dict[str, list[nn.Parameter]]:
        return {
            f"{name}/{group}": parameters
            for name, policy in self.built().items()
            for group, parameters in policy.update_rule.trained_groups().items()
        }

    def logged_schedules(self) -> dict[str, Schedule]:
        members = self.possible_learners().items()
        return {f"{name}/{key}": value for name, policy in members for key, value in policy.logged_schedules().items()}

    def begin_iteration(self, horizon: int | None) -> None:
        self._choose()
        if callable(self.policies_to_train):
            self._learned.update(self.learning)
        self.counters.horizon, self.counters.updates_at_sampling = horizon or 0, self.counters.updates
        for name, policy in self.built().items():
            if name in self.learning:
                policy.counters = replace(self.counters)  # its schedules follow this run, whatever it did before
                policy.begin_iteration(horizon)
            else:
                policy.move_exploration()
        for pool in self._of_kind(PastVersions).values():
            if pool.versions:
                pool.begin_iteration(self.policies[pool.of], self.counters.iterations)
        self.update_rule.activate_groups()
        self.update_rule.move_rates()

    def forget_episodes(self) -> None:
        for policy in self.built().values():
            policy.forget_episodes()

    def count_steps(self, stats: RolloutStats) -> None:
        super().count_steps(stats)
        assert self.rollout_stats is not None
        for name, pool in self._of_kind(PastVersions).items():
            pool.count_games((number, points) for own, number, points in self.rollout_stats.games if own == name)
        for policy in self.current_learners().values():
            policy.counters = replace(self.counters)

    def training_step(self, batch: Batch, batch_idx: int) -> dict[str, Tensor]:
        losses: list[Tensor] = []
        statistics: dict[str, Tensor] = {}
        for name, own in batch["policies"].items():
            output = self.policies[name].training_step(own, batch_idx)
            losses.append(output if isinstance(output, Tensor) else output["loss"])
            statistics |= {f"{name}/{key}": value for key, value in step_statistics(output).items()}
            self.update_rule.member_rows[name].copy_(own["valid"].sum())
        # DDP wants a gradient for every weight, so those of frozen members get a zero one.
        if not torch.compiler.is_compiling() and self.update_rule.is_distributed:
            frozen = [policy for name, policy in self.built().items() if name not in batch["policies"]]
            losses += [0 * p.sum() for policy in frozen for p in policy.parameters() if p.requires_grad]
        return {"loss": torch.stack(losses).sum(), **statistics, **self.update_rule.row_counts()}

    def after_update(self) -> None:
        for name in self.update_rule.updating or self.learning:
            self.policies[name].after_update()

    def end_iteration(self, statistics: dict[str, float]) -> None:
        frozen = tuple(f"{name}/" for name in self.built() if name not in self.learning)
        for key in [key for key in statistics if key.startswith(frozen)]:  # of the zero gradients that DDP was given
            del statistics[key]
        for name, policy in self.current_learners().items():
            policy.counters.updates = self.counters.updates
            own = {key.partition("/")[2]: value for key, value in statistics.items() if key.startswith(f"{name}/")}
            own = policy.statistics.take_means() | own
            policy.end_iteration(own)
            statistics |= {f"{name}/{key}": value for key, value in own.items()}

    # With no Trainer, a batch is a mapping from policies' names to their own.

    def as_stored_batch(self, batch: Mapping[str, Any]) -> Batch:
        batches = batch["policies"] if isinstance(batch, Batch) and "policies" in batch else batch
        if strangers := [name for name in batches if name not in self.policies]:
            raise ConfigError(f"A MultiAgent's batch is keyed by {listed(self.policies)}, not by {strangers[0]!r}.")
        self._choose()
        own = {name: p.as_stored_batch(batches[name]) for name, p in self.current_learners().items() if name in batches}
        if not own:
            raise ConfigError(f"The batch has nothing for the policies that learn: {listed(self.learning)}.")
        return joined(own)

    def as_minibatch(self, batch: Batch) -> Batch:
        return joined({name: self.policies[name].as_minibatch(own) for name, own in batch["policies"].items()})

    def fit_to_batch(self, batch: Batch) -> None:
        for name, own in batch["policies"].items():
            self.policies[name].fit_to_batch(own)

    # Acting.

    def _no_lone_answer(self, *args: Any, **kwargs: Any) -> Any:
        raise ConfigError("That differs from policy to policy. Ask policy_of(agent), or policies[name].")

    get_initial_state = compute_log_likelihoods = postprocess_trajectory = _no_lone_answer

    def is_recurrent(self) -> bool:
        return any(policy.is_recurrent() for policy in self.built().values())

    def compute_single_action(self, obs: Any, *args: Any, agent: Any = None, **kwargs: Any) -> Any:
        """`Policy.compute_single_action`, of the policy that plays `agent`."""
        if agent is None:
            raise ConfigError("A MultiAgent must know whose observation it is. Pass agent=.")
        with self.lock:
            return self.policy_of(agent).compute_single_action(obs, *args, agent=agent, **kwargs)

    def compute_actions(
        self,
        obs_batch: Any,
        state_batches: Any = None,
        prev_action_batch: Any = None,
        prev_reward_batch: Any = None,
        info_batch: Any = None,
        *,
        explore: bool = True,
        timestep: int | None = None,
        agents: Sequence[Any] | None = None,
    ) -> Any:
        """Act on lists with one entry for each of `agents`; or, as `compute_agent_actions`, on dicts by agent."""
        if prev_action_batch is not None:
            raise ConfigError("Each agent's state holds its previous action. To change one, ask its own policy.")
        if agents is None and isinstance(obs_batch, Mapping):
            by_agent = obs_batch, state_batches, prev_reward_batch, info_batch
            return self.compute_agent_actions(*by_agent, explore=explore, timestep=timestep)
        if agents is None:
            raise ConfigError("A MultiAgent must know whose each observation is. Pass agents=, or a dict by agent.")
        given = [[None] * len(agents) if x is None else x for x in (state_batches, prev_reward_batch, info_batch)]
        return act_by_agent(self, agents, obs_batch, *given, explore=explore, timestep=timestep)

    def compute_actions_from_input_dict(self, input_dict: Mapping[str, Any], **kwargs: Any) -> Any:
        """`compute_actions` on `obs`, `states`, `prev_rewards`, `infos` and `agents`."""
        states, rewards, infos, agents = map(input_dict.get, ("states", "prev_rewards", "infos", "agents"))
        return self.compute_actions(input_dict["obs"], states, None, rewards, infos, agents=agents, **kwargs)

    def export_model(self, export_dir: PathOrUrl, onnx: int | bool | None = None) -> AnyPath:
        """Export each policy that has weights into a folder of its name. Returns `export_dir`."""
        self.require_spaces()
        for name, policy in self.built().items():
            policy.export_model(as_path(export_dir) / name, onnx)
        return as_path(export_dir)

    # Checkpoints.

    def describe_call(self) -> dict[str, Any]:
        call = super().describe_call()
        rule = self.policies_to_train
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
            "past_results": {name: pool.results() for name, pool in self._of_kind(PastVersions).items()},
            "playing": sorted(self._playing or ()),
            "learned": sorted(self._learned),
        }

    def take_description(self, section: Mapping[str, Any]) -> None:
        if "members" not in section:
            raise CheckpointError("The checkpoint holds one policy. Make it a member, as {checkpoint: PATH}.")
        for name, description in section["members"].items():
            if name not in self.networks():
                raise CheckpointError(f"The checkpoint has weights for {name!r}. Leave that policy as it was.")
            self.policies[name].take_description(description)
        for name, pool in self._of_kind(PastVersions).items():
            if name in section["past_results"]:
                pool.load_results(section["past_results"][name])
            if pool.of in self.built():
                pool.versions = nn.ModuleList()  # the checkpoint may have had that policy's networks built anew
                pool.bind(self.policies[pool.of])
        for description in section["opponents"]:
            if isinstance(member := dict(self.policies).get(description["name"]), Opponent):
                (player := member.blank_copy()).take_description(description)
                self._stand_ins |= {(description["name"], agent): player for agent in description["agents"]}
        self.counters, rule = Counters(**section["counters"]), self.policies_to_train
        if callable(rule) or rule == section["policy"]["init_args"].get("policies_to_train"):
            self._learned = set(section.get("learned", ())) & set(self.policies)
        if self._playing is None:
            self._playing = set(section["playing"])

    def restore_from(self, checkpoint: dict[str, Any], strict: bool | None = None) -> None:
        """A member that has its networks already, or needs none, was put in by the user, and stays as it is."""
        section, pools = section_of(checkpoint), self._of_kind(PastVersions)
        kept = {*self.built(), *self._of_kind(Opponent)}
        kept |= {name for name, pool in pools.items() if pool.of in kept}
        forms = section["policy"]["init_args"].get("policies", {})
        if not self.built() and all(saved_form(self.policies[name]) == forms.get(name) for name in kept):
            return super().restore_from(checkpoint, strict)
        for name in kept & set(pools):
            pools[name].bind(self.policies[pools[name].of])
        prefixes = tuple(f"policies.{name}." for name in kept)
        state = {key: value for key, value in checkpoint["state_dict"].items() if not key.startswith(prefixes)}
        state |= {key: value for key, value in self.state_dict().items() if key.startswith(prefixes)}
        members = {name: value for name, value in section.get("members", {}).items() if name not in kept}
        results = {name: value for name, value in section.get("past_results", {}).items() if name not in kept}
        own = section | {"members": members, "past_results": results}
        return super().restore_from({KEY: own, "state_dict": state}, strict)

    @classmethod
    def arguments_from(cls, saved: Mapping[str, Any], overrides: Mapping[str, Any]) -> dict[str, Any]:
        policies = specs_from(saved["init_args"].get("policies"), overrides.get("policies"))
        return super().arguments_from(saved, overrides) | {"policies": policies}
