"""The ways to name a member of a `MultiAgent`: in Python, in YAML, and in a checkpoint."""

import os
import re
from collections.abc import Mapping
from typing import Any

from rlpolicy.algorithms import ALGORITHMS
from rlpolicy.arguments import flag, refuse_unknown, refuse_unknown_keywords
from rlpolicy.checkpoints.files import read_checkpoint
from rlpolicy.credentials import hidden_in_url
from rlpolicy.errors import CheckpointError, ConfigError, RLPolicyError, did_you_mean
from rlpolicy.imports import import_callable
from rlpolicy.multiagent.opponents import PastVersions, RandomPlayer, Scripted
from rlpolicy.networks.custom import already_imported
from rlpolicy.policy.policy import Policy
from rlpolicy.policy.saving import class_at, restore, saved_class

Member = Policy | PastVersions
_KINDS = {"class_path", "checkpoint", "script", "past"}


def member_from(name: str, spec: Any) -> Member:
    """The policy that `spec` is or describes."""
    try:
        return _member_from(spec)
    except RLPolicyError as error:
        raise type(error)(f"In the policy {name!r}: {error}") from error


def opponent_from(name: str, spec: Any) -> Policy:
    """The opponent that `spec` is or describes. Text is "random", `module:function` or a checkpoint's path."""
    explores, has_script = False, isinstance(spec, Mapping) and "script" in spec
    if isinstance(spec, str | os.PathLike) and spec != "random":
        is_script = isinstance(spec, str) and re.fullmatch(r".+:[^\W\d]\w*", spec)
        spec = {"script" if is_script else "checkpoint": str(spec)}
    elif isinstance(spec, Mapping) and "checkpoint" in spec:
        spec = dict(spec)
        explores = flag("explore", spec.pop("explore", False))
    elif isinstance(spec, PastVersions | type) or not (callable(spec) or isinstance(spec, str) or has_script):
        raise ConfigError(
            f"The opponent {name!r} must be random, module:function, a checkpoint or {{checkpoint: PATH, explore: "
            f"true}}; or from Python, a function or a policy. But it is {spec!r:.100}."
        )
    opponent = member_from(name, spec)
    assert isinstance(opponent, Policy)
    if explores:
        opponent.always_explores = True
        opponent.move_exploration()
    return opponent


def _member_from(spec: Any) -> Member:
    if isinstance(spec, Policy | PastVersions):
        return spec
    if isinstance(spec, str) and spec == "random":
        return RandomPlayer()
    if isinstance(spec, str | type):
        return _construct(spec, {})
    if callable(spec):
        return Scripted(spec)
    if not isinstance(spec, Mapping) or len(_KINDS & set(spec)) > 1:
        raise ConfigError(
            f"Cannot read {spec!r:.100}. Write PPO, random, {{class_path: PPO, init_args: {{lr: 1e-3}}}}, "
            "{checkpoint: PATH}, {script: module:function} or {past: NAME}."
        )
    options = dict(spec)
    if "checkpoint" in options:
        checkpoint = read_checkpoint(str(options.pop("checkpoint")))
        chosen = options.pop("policy", None)
        loaded = restore(checkpoint, saved_class(checkpoint), options.pop("init_args", None) or options)
        member = loaded.only_policy(chosen)
        member.__dict__["loaded_from"] = _source(spec)
        return member
    if "script" in options:
        script = options["script"]
        if others := [name for name in options if name != "script"]:
            raise ConfigError(f"A script takes no options, but has {others[0]!r}. Give its function defaults instead.")
        return Scripted(import_callable(script) if isinstance(script, str) else script)
    if "past" in options:
        of = str(options.pop("past"))
        refuse_unknown_keywords("PastVersions", options, PastVersions)
        return PastVersions(**{"of": of, **options})
    nested = options.pop("init_args", None) or {}
    if not isinstance(nested, Mapping):
        raise ConfigError(f"init_args must hold options, such as {{lr: 1e-3}}, but it is {nested!r}.")
    source = options.pop("loaded_from", None)
    member = _construct(options.pop("class_path", "PPO"), {**nested, **options})
    member.__dict__["loaded_from"] = source
    return member


def _source(spec: Mapping[str, Any]) -> list[str]:
    return [hidden_in_url(str(spec["checkpoint"])), str(spec.get("policy") or "")]


def _construct(source: Any, options: dict[str, Any]) -> Policy:
    cls = source
    if isinstance(source, str):
        if source not in ALGORITHMS and not {".", ":"} & set(source):
            known = [*ALGORITHMS, "random"]
            raise ConfigError(f"There is no model {source!r}.{did_you_mean(source, known)} Try: {', '.join(known)}.")
        cls = ALGORITHMS.get(source) or import_callable(source)
    if not (isinstance(cls, type) and issubclass(cls, Policy)):
        raise ConfigError(f"{source!r} is not a policy class. For a function that picks actions, write {{script: …}}.")
    try:
        return cls(**options)
    except TypeError:  # a user's class has passed on its `**kwargs`
        refuse_unknown(cls, options, "policy", cls.learns_from)
        raise


def saved_form(member: Member) -> Any:
    """What a checkpoint holds of a member's construction."""
    if isinstance(member, PastVersions):
        form = {"past": member.of, "size": member.size, "every": member.every}
        return form if member.sampling == "uniform" else form | {"sampling": member.sampling}
    if isinstance(member, Scripted):
        return {"script": None}
    if isinstance(member, RandomPlayer):
        return "random"
    return member.describe_call() | ({"loaded_from": source} if (source := vars(member).get("loaded_from")) else {})


def specs_from(saved: Any, given: Any) -> dict[str, Any]:
    """A checkpoint's members under a user's changes. Of what only the file names, nothing is imported or opened."""
    if not isinstance(given, Mapping | None):
        raise ConfigError(f"policies must be a mapping of names to policies, but it is {given!r:.100}.")
    specs = dict(given or {})
    try:
        for name, form in saved.items():
            own = specs.get(name, {})
            # The file that the run began with, as its config names it. The run's checkpoint has the newer weights.
            if (
                isinstance(own, Mapping)
                and "checkpoint" in own
                and form != "random"
                and form.get("loaded_from") == _source(own)
            ):
                own = {key: value for key, value in own.items() if key not in ("checkpoint", "policy")}
            if isinstance(own, Mapping) and not _KINDS & set(own):
                specs[name] = _spec_from(name, form, {**own.get("init_args", {}), **own})
    except (KeyError, TypeError, AttributeError) as error:
        raise CheckpointError(f"The checkpoint's record of its policies is damaged: {error!r}.") from error
    return specs


def _spec_from(name: str, form: Any, changes: dict[str, Any]) -> Any:
    changes.pop("init_args", None)
    if form in ("random", {"script": None}):
        return form
    if "past" in form:
        return {key: form[key] for key in ("past", "size", "every", "sampling") if key in form} | changes
    again = f"Give the policy {name!r} again: to rp.load as policies={{{name!r}: …}}, or in a --config."
    if missing := [option for option in form["unsaved"] if option not in changes]:
        raise CheckpointError(f"The checkpoint could not hold the arguments {missing}. {again}")
    try:
        cls, options = class_at(form["class"]), dict(form["init_args"])
        if options.get("encoder") is not None and "encoder" not in changes:
            options["encoder"] = already_imported(options["encoder"])
    except CheckpointError as error:
        raise CheckpointError(f"{error} {again}") from error
    if "policies" in options or "script" in form:
        raise CheckpointError(f"The checkpoint's record of the policy {name!r} is damaged.")
    spec = {"class_path": cls.__name__ if cls in ALGORITHMS.values() else cls, "init_args": options | changes}
    return spec | ({"loaded_from": list(map(str, form["loaded_from"]))} if "loaded_from" in form else {})
