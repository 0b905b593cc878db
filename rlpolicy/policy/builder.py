"""A policy class from functions."""

import inspect
import sys
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, fields, replace
from functools import partial
from typing import Any, ClassVar

import torch
from torch import Tensor, nn

from rlpolicy.arguments import count
from rlpolicy.batch import Batch
from rlpolicy.errors import ConfigError, did_you_mean
from rlpolicy.policy.actor import Actor
from rlpolicy.policy.batches import stored_batch
from rlpolicy.policy.dry_run import dry_run
from rlpolicy.policy.policy import Policy
from rlpolicy.policy.statistics import step_statistics
from rlpolicy.policy.update import Gradients, UpdateRule

Hook = Callable[..., Any] | None


@dataclass(frozen=True)
class Hooks:
    """The functions of a built policy. docs/reference/hooks.md says what each takes and returns."""

    loss_fn: Callable[..., Any]
    get_batch_divisibility_req: Hook = None
    validate_spaces: Hook = None
    before_init: Hook = None
    make_model: Hook = None
    make_model_and_action_dist: Hook = None
    before_loss_init: Hook = None
    optimizer_fn: Hook = None
    after_init: Hook = None
    action_sampler_fn: Hook = None
    action_distribution_fn: Hook = None
    extra_action_out_fn: Hook = None
    postprocess_fn: Hook = None
    compute_gradients_fn: Hook = None
    apply_gradients_fn: Hook = None
    stats_fn: Hook = None
    grad_stats_fn: Hook = None
    extra_learn_fetches_fn: Hook = None

    def __post_init__(self) -> None:
        for name, hook in vars(self).items():
            if not callable(hook) and (hook is not None or name == "loss_fn"):
                raise ConfigError(f"{name} must be a function, but it is {hook!r}.")
        if self.make_model and self.make_model_and_action_dist:
            raise ConfigError("Give make_model or make_model_and_action_dist, not both.")
        for name in ("action_sampler_fn", "action_distribution_fn"):
            if getattr(self, name) and not (self.make_model or self.make_model_and_action_dist):
                raise ConfigError(f"{name} needs make_model: the default networks would never be used.")


class BuiltUpdateRule(UpdateRule):
    """Calls a built policy's hooks for its losses, its gradients and its optimizers' steps."""

    policy: "BuiltPolicy"

    def losses_of(self, batch: Batch) -> tuple[Sequence[Tensor], dict[str, Tensor]]:
        output = self.policy.call_hook("loss_fn", batch)
        named = dict(output) if isinstance(output, Mapping) else {"loss": output}
        losses: list[Any] = list(loss) if isinstance(loss := named.get("loss"), list | tuple) else [loss]
        if not all(isinstance(loss, Tensor) and loss.dim() == 0 for loss in losses):
            raise ConfigError("loss_fn must return a scalar tensor for each optimizer; reduce with rp.masked_mean.")
        if len(losses) != max(len(self.policy.made_optimizers), 1):
            raise ConfigError(f"loss_fn must return one loss for each optimizer, but it returned {len(losses)}.")
        named["loss"] = sum(losses)
        if len(losses) > 1:
            named |= {f"loss_{index}": loss for index, loss in enumerate(losses)}
        named |= (self.policy.call_hook("stats_fn", batch) or {}) | (
            self.policy.call_hook("extra_learn_fetches_fn") or {}
        )
        return losses, step_statistics(named)

    def differentiate(self, loss: Tensor, parameters: list[Tensor]) -> Sequence[Tensor | None]:
        if self.policy.hooks.compute_gradients_fn:
            return self.policy.call_hook("compute_gradients_fn", loss, parameters)
        return super().differentiate(loss, parameters)

    def gradients_of(self, batch: Batch) -> tuple[Gradients, dict[str, Tensor]]:
        gradients, statistics = super().gradients_of(batch)
        return gradients, statistics | step_statistics(self.policy.call_hook("grad_stats_fn", batch, gradients) or {})

    def step_optimizers(self, gradients: Sequence[Any]) -> None:
        if self.policy.hooks.apply_gradients_fn:
            return self.policy.call_hook("apply_gradients_fn", gradients)
        return super().step_optimizers(gradients)


class BuiltPolicy(Policy):
    """The base of what `build_policy` returns. Each method here calls a hook, if there is one."""

    hooks: ClassVar[Hooks]
    defaults: ClassVar[dict[str, Any]]
    mixins: ClassVar[tuple[type, ...]]
    made_optimizers: list[Any]
    update_rule_class = BuiltUpdateRule

    @classmethod
    def with_updates(cls, name: str | None = None, **changes: Any) -> type["BuiltPolicy"]:
        """Another class, with some of `build_policy`'s arguments changed. `defaults` are merged."""
        defaults = cls.defaults | dict(changes.pop("defaults", {}))
        mixins, critic = changes.pop("mixins", cls.mixins), changes.pop("critic", cls.has_critic)
        return _make_class(name or cls.__name__, replace(cls.hooks, **_known(changes)), defaults, mixins, critic)

    @property
    def model(self) -> nn.Module:
        """What `make_model` returned, or else the default actor."""
        return self.actor

    def call_hook(self, name: str, *arguments: Any) -> Any:
        """What the hook of this name returns; `None` if there is none."""
        hook = getattr(self.hooks, name)
        return None if hook is None else hook(self, *arguments)

    def build(self) -> None:
        hooks, spaces = self.hooks, (self.observation_space, self.action_space)
        if hooks.get_batch_divisibility_req:
            self.batch_divisibility = count("get_batch_divisibility_req", self.call_hook("get_batch_divisibility_req"))
        self.call_hook("validate_spaces", *spaces)
        self.call_hook("before_init")
        if not (hooks.make_model or hooks.make_model_and_action_dist):
            return super().build()
        unused = {
            "memory": self.memory_kind,
            "encoder": self.encoder_setting,
            "critic": self.has_critic,
            "hidden_sizes": self.hidden_sizes,
            "layer_norm": self.layer_norm,
        }
        unused |= {"use_prev_action": self.use_prev_action, "use_prev_reward": self.use_prev_reward}
        if clash := [name for name, value in unused.items() if value not in (None, False)]:
            raise ConfigError(f"make_model replaces the default networks, so {clash[0]} cannot be set with it.")
        self.encoder = nn.Identity()
        if hooks.make_model:
            self.actor = self.call_hook("make_model", *spaces)
        else:
            self.actor, self.distribution = self.call_hook("make_model_and_action_dist", *spaces)
        if not (hooks.action_sampler_fn or hooks.action_distribution_fn):
            width, wanted = self.measure_width(self.actor, "model"), self.distribution.input_size
            if width != wanted:
                raise ConfigError(f"The model has {width} outputs, but policy.distribution.input_size is {wanted}.")

    def _build_all(self) -> None:
        super()._build_all()
        self.call_hook("before_loss_init")
        made = self.call_hook("optimizer_fn")
        self.made_optimizers = [] if made is None else list(made) if isinstance(made, list | tuple) else [made]
        # Lightning's automatic optimization has one optimizer and does the gradients itself.
        by_hand = ("compute_gradients_fn", "apply_gradients_fn", "grad_stats_fn")
        self.automatic_optimization = len(self.made_optimizers) < 2 and not any(vars(self.hooks)[n] for n in by_hand)
        if made is not None and self.lr.varies:
            raise ConfigError("optimizer_fn sets its own learning rate, so lr cannot be a schedule.")
        unused = dry_run(self)
        self.unused_columns = () if self.hooks.grad_stats_fn else unused  # that hook reads the batch too
        self.call_hook("after_init")

    def configure_optimizers(self) -> Any:
        return self.made_optimizers or super().configure_optimizers()

    def training_step(self, batch: Batch, batch_idx: int) -> dict[str, Tensor]:
        if self.automatic_optimization:
            losses, statistics = self.update_rule.losses_of(batch)
            return statistics | {"loss": losses[0]}
        gradients, statistics = self.update_rule.gradients_of(batch)
        with torch.no_grad():
            self.update_rule.step_optimizers(gradients)
            self.after_update()
        # Stepping through Lightning would add one to `global_step` for each optimizer.
        self.trainer.fit_loop.epoch_loop.manual_optimization.optim_step_progress.increment_completed()
        return statistics

    def new_actor(self, explore: bool, agents: Sequence[int] | None = None, **options: Any) -> Actor:
        if self.hooks.extra_action_out_fn:
            options["extra_outputs"] = partial(self.hooks.extra_action_out_fn, self)
        return super().new_actor(explore, agents, **options)

    def sample_actions(self, batch: Batch, explore: bool) -> tuple[Tensor, Tensor | None]:
        result = self.call_hook("action_sampler_fn", batch, explore)
        return result if isinstance(result, tuple) else (result, None)


def _no_distribution(self: BuiltPolicy, *arguments: Any, **context: Any) -> Any:
    raise ConfigError(
        f"{type(self).__name__} has an action_sampler_fn and no distribution, so it has no log-likelihoods. "
        "Give action_distribution_fn too."
    )


def _known(hooks: dict[str, Any]) -> dict[str, Any]:
    names = [field.name for field in fields(Hooks)]
    for name in hooks:
        if name not in names:
            raise ConfigError(f"build_policy has no hook {name!r}.{did_you_mean(name, names)}")
    return hooks


def _signature(defaults: Mapping[str, Any]) -> inspect.Signature:
    """Every option, typed by its default, which is what makes them flags."""
    inherited = {
        name: parameter.replace(kind=parameter.KEYWORD_ONLY, default=defaults.get(name, parameter.default))
        for name, parameter in list(inspect.signature(Policy.__init__).parameters.items())[1:]
    }
    own = [
        inspect.Parameter(name, inspect.Parameter.KEYWORD_ONLY, default=value, annotation=_type_of(value))
        for name, value in defaults.items()
        if name not in inherited
    ]
    return inspect.Signature(
        [inspect.Parameter("self", inspect.Parameter.POSITIONAL_OR_KEYWORD), *own, *inherited.values()]
    )


def _type_of(value: Any) -> Any:
    if isinstance(value, list | tuple):
        return Sequence[type(value[0])] if len({type(item) for item in value}) == 1 else list  # type: ignore[misc]
    return float | int | str | None if value is None else type(value)


def _make_class(
    name: str, hooks: Hooks, defaults: dict[str, Any], mixins: Sequence[type], critic: bool
) -> type[BuiltPolicy]:
    signature = _signature(defaults)
    own = [option for option in defaults if option not in _signature({}).parameters]

    def __init__(self: Any, **options: Any) -> None:
        options = defaults | options
        spaces = [options.pop(space, None) for space in ("observation_space", "action_space")]
        Policy.__init__(self, **{option: value for option, value in options.items() if option not in own})
        for option in own:
            if hasattr(self, option):
                raise ConfigError(f"The option {option!r} has the name of one of the policy's attributes. Rename it.")
            setattr(self, option, options[option])
        self.hparams.update({option: options[option] for option in own})
        self.hparams.pop("options", None)
        self._hparams_initial = dict(self.hparams)
        self._take_spaces(*spaces)

    __init__.__signature__ = signature  # type: ignore[attr-defined]
    members = {
        "__init__": __init__,
        "__module__": sys._getframe(2).f_globals["__name__"],  # the caller's, where pickle and --model look
        "__doc__": f"{name}.\n\nArgs:" + inspect.cleandoc(str(Policy.__doc__)).partition("Args:")[2],
        "hooks": hooks,
        "defaults": defaults,
        "mixins": tuple(mixins),
        "has_critic": critic,
        "samples_by_itself": hooks.action_sampler_fn is not None,
    }
    if hooks.action_distribution_fn:
        members["forward"] = lambda self, obs: self.call_hook("action_distribution_fn", obs)
    elif hooks.action_sampler_fn and not hooks.make_model_and_action_dist:
        members["forward"] = _no_distribution
    if hooks.postprocess_fn:
        members["postprocess_trajectory"] = lambda self, batch, other_agent_batches=None, episode=None: self.call_hook(
            "postprocess_fn", stored_batch(self, batch), other_agent_batches, episode
        )
    return type(name, (*mixins, BuiltPolicy), members)


def build_policy(
    name: str,
    loss_fn: Callable[..., Any],
    *,
    defaults: Mapping[str, Any] | None = None,
    mixins: Sequence[type] = (),
    critic: bool = False,
    **hooks: Any,
) -> type[BuiltPolicy]:
    """A policy class that works with the command line, checkpoints and the fast path.

    Args:
        name: The class's name. Assign the class to it, so that checkpoints and `--model` find it.
        loss_fn: `(policy, batch)` to a loss, a list of one for each optimizer, or a dict with either as `loss`.
        defaults: The policy's options, which become attributes and typed flags. It may change those of `Policy`.
        mixins: More base classes. Their `__init__` is not called; set them up in `before_init`.
        critic: Give the default networks a critic.
        **hooks: The other fields of `Hooks`.
    """
    return _make_class(name, Hooks(loss_fn, **_known(hooks)), dict(defaults or {}), mixins, critic)
