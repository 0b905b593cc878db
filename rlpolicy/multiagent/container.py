"""Several policies as one LightningModule, with one summed loss and one optimizer."""

from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
from lightning.pytorch.core.hooks import ModelHooks
from lightning.pytorch.core.optimizer import _configure_optimizers
from torch import Tensor, nn

from rlpolicy.batch import Batch, joined
from rlpolicy.errors import ConfigError
from rlpolicy.multiagent.mapping import Lineup
from rlpolicy.multiagent.members import MembersModule
from rlpolicy.multiagent.opponents import PastVersions
from rlpolicy.policy.policy import Policy
from rlpolicy.policy.requests import act_by_agent
from rlpolicy.policy.statistics import RolloutStats, Statistics, step_statistics
from rlpolicy.schedules import Schedule
from rlpolicy.spaces.agents import listed

_LOOP_HOOKS = [
    *(name for name in vars(ModelHooks) if name.startswith(("on_train", "on_fit", "on_before", "on_after"))),
    *("backward", "optimizer_step", "optimizer_zero_grad", "configure_gradient_clipping", "configure_callbacks"),
]


class MultiAgent(MembersModule):
    """Several policies in one PettingZoo environment. Each keeps its own options, normalisers and clipping.

    Args:
        policies: Names, each with a policy: PPO, {class_path: PPO, init_args: {...}}, {checkpoint: PATH}, random,
            {script: module:function} or {past: NAME}. From Python, also a policy, a function or a PastVersions.
        mapping: Agents or patterns, each with a policy's name, as in {"adversary_*": hunter}; or a function of the
            agent. With a list of these, episodes take each in turn. Null gives agent adversary_0 the policy
            adversary_0 or adversary.
        policies_to_train: Names, or a function of a name that is asked at every iteration. The others do not change.
            Null trains all that can learn.
        max_retraces: Leave the fast path after tracing the update again so often. Null allows any number.
    """

    def __init__(
        self,
        policies: Mapping[str, Any],
        mapping: Lineup | Sequence[Lineup] | None = None,
        policies_to_train: Collection[str] | Callable[..., bool] | None = None,
        max_retraces: int | None = 20,
    ) -> None:
        MembersModule.__init__(self, policies, mapping, policies_to_train, max_retraces)
        self._rows: dict[str, Tensor] = {}
        self.statistics = Statistics(by_policy=True)

    def possible_learners(self) -> dict[str, Policy]:
        return self.built() if callable(self.__dict__["policies_to_train"]) else self.current_learners()

    @property
    def learns_from(self) -> str | None:  # type: ignore[override]
        """What the first of the policies that learn declares."""
        return next(filter(None, (policy.learns_from for policy in self.current_learners().values())), None)

    def take_spaces_of(self, data: Any) -> None:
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

    def _choose(self) -> None:
        self.learning = self.choose_learners()
        if not self.learning:
            raise ConfigError("No policy would learn. Check policies_to_train, and that mapping gives those an agent.")

    def setup(self, stage: str) -> None:
        super().setup(stage)
        for policy in self.built().values():
            policy.trainer = self.trainer

    # Learning.

    def configure_optimizers(self) -> Any:
        """The members' optimizers as one. Frozen members are in it too, so that a resumed run may train them."""
        kinds, groups = {}, dict[str, list[dict[str, Any]]]()
        for name, policy in self.built().items():
            optimizers, schedulers, _ = _configure_optimizers(policy.configure_optimizers())
            if len(optimizers) == 1 and not schedulers:
                kinds[name] = torch.optim.Adam if type(optimizers[0]) is torch.optim.AdamW else type(optimizers[0])
                groups[name] = [
                    group | {"policy": name, "name": f"{name}/{group.get('name', index)}"}
                    for index, group in enumerate(optimizers[0].param_groups)
                ]
        wanted = {kinds.get(name) for name in self.possible_learners()} or {torch.optim.Adam}
        if len(wanted) > 1 or (kind := wanted.pop()) is None:
            raise ConfigError(
                f"The policies that learn ({listed(self.possible_learners())}) share one optimizer step, so each needs "
                "one optimizer, all of one class, and no scheduler. For a changing rate, give lr as a schedule."
            )
        return kind([group for name in groups if kinds[name] is kind for group in groups[name]])

    def parameter_groups(self) -> dict[str, list[nn.Parameter]]:
        return {
            f"{name}/{group}": parameters
            for name, policy in self.built().items()
            for group, parameters in policy.trained_groups().items()
        }

    def trained_groups(self) -> dict[str, list[nn.Parameter]]:
        return self.parameter_groups()

    def activate_groups(self) -> None:
        super().activate_groups()
        self.active = {group: ~flag for group, flag in self.active.items()}
        self._rows = {name: torch.zeros((), dtype=torch.int64, device=self.device) for name in self.learning}
        self.group_rows = {}
        for name, policy in self.current_learners().items():
            policy.activate_groups()
            self.active |= {f"{name}/{group}": flag for group, flag in policy.active.items()}
            self.group_rows |= {f"{name}/{group}": self._rows[name] for group in policy.active}

    def clip_limits(self, gradient_clip_val: float | None = None) -> dict[str, float | None]:
        return {
            f"{name}/{group}": limit
            for name, policy in self.current_learners().items()
            for group, limit in policy.clip_limits(gradient_clip_val).items()
        }

    def row_counts(self) -> dict[str, Tensor]:
        return {f"{name}/rows": rows.clone() for name, rows in self._rows.items()}

    def scheduled_rate(self, group: Mapping[str, Any]) -> float:
        return self.policies[group["policy"]].scheduled_rate(group)

    def logged_schedules(self) -> dict[str, Schedule]:
        members = self.possible_learners().items()
        return {f"{name}/{key}": value for name, policy in members for key, value in policy.logged_schedules().items()}

    def begin_iteration(self, horizon: int | None) -> None:
        self._choose()
        if callable(self.__dict__["policies_to_train"]):
            self._learned.update(self.learning)
        self.counters.horizon, self.counters.updates_at_sampling = horizon or 0, self.counters.updates
        for name, policy in self.built().items():
            if name in self.learning:
                policy.counters = replace(self.counters)  # its schedules follow this run, whatever it did before
                policy.begin_iteration(horizon)
                policy._current_fx_name = "training_step"  # which self.log asks for
            else:
                policy.move_exploration()
        for pool in self._of_kind(PastVersions).values():
            if pool.versions:
                pool.begin_iteration(self.policies[pool.of], self.counters.iterations)
        self.activate_groups()
        self.move_rates()

    def forget_episodes(self) -> None:
        for policy in self.built().values():
            policy.forget_episodes()

    def record_experience(self, experience: RolloutStats) -> None:
        super().record_experience(experience)
        for policy in self.current_learners().values():
            policy.counters = replace(self.counters)

    def training_step(self, batch: Batch, batch_idx: int) -> dict[str, Tensor]:
        losses: list[Tensor] = []
        statistics: dict[str, Tensor] = {}
        for name, own in batch["policies"].items():
            output = self.policies[name].training_step(own, batch_idx)
            losses.append(output if isinstance(output, Tensor) else output["loss"])
            statistics |= {f"{name}/{key}": value for key, value in step_statistics(output).items()}
            self._rows[name].copy_(own["valid"].sum())
        if not torch.compiler.is_compiling() and self._is_distributed():  # DDP wants a gradient for every weight
            frozen = [policy for name, policy in self.built().items() if name not in batch["policies"]]
            losses += [0 * p.sum() for policy in frozen for p in policy.parameters() if p.requires_grad]
        return {"loss": torch.stack(losses).sum(), **statistics, **self.row_counts()}

    def after_update(self) -> None:
        for policy in self.current_learners().values():
            policy.after_update()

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
            policy: Any = self.policy_of(agent)
            if policy.scripted_by is not None:
                return policy.follow_script(obs, kwargs.get("info") or (args[3:] or [{}])[0], agent), [], {}
            return policy.compute_single_action(obs, *args, agent=agent, **kwargs)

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

    def export_model(self, export_dir: str | Path, onnx: int | bool | None = None) -> Path:
        """Export each policy that has weights into a folder of its name. Returns `export_dir`."""
        self.require_spaces()
        for name, policy in self.built().items():
            policy.export_model(Path(export_dir) / name, onnx)
        return Path(export_dir)
