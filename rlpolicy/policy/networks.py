"""Building a policy's networks, from its options and its spaces."""

import inspect
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import gymnasium as gym
import numpy as np
import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_map

from rlpolicy.arguments import KeepsArguments, choice, count, flag, layer_sizes, number
from rlpolicy.batch import Batch
from rlpolicy.distributions.base import Family
from rlpolicy.distributions.masks import MaskFinder, MaskKey
from rlpolicy.distributions.mixed import family_for
from rlpolicy.distributions.trees import TREE_MODES, TreeCategorical
from rlpolicy.errors import CheckpointError, ConfigError, did_you_mean, summarize
from rlpolicy.networks.custom import custom_encoder, refuse_new_parameters
from rlpolicy.networks.encoders import ImageEncoder, encoder_for
from rlpolicy.networks.layers import ACTIVATIONS, action_head, hidden_layers, value_layers
from rlpolicy.networks.memory import ColumnFeatures, Memory
from rlpolicy.networks.normalizers import RewardScale
from rlpolicy.networks.preprocessor import Preprocessor
from rlpolicy.policy.forward import ForwardModule
from rlpolicy.policy.history import History
from rlpolicy.spaces.agents import listed
from rlpolicy.spaces.base import Codec
from rlpolicy.spaces.choose import codec_for, leaves_of, narrowed_like
from rlpolicy.spaces.images import Images, field_name
from rlpolicy.spaces.nested import as_tree

NETWORK_OPTIONS = (
    *("hidden_sizes", "activation", "normalize_observations", "memory", "memory_size", "use_prev_action"),
    *("use_prev_reward", "frame_stack", "action_tree", "allow_nop", "actions_per_step", "autoregressive_actions"),
    "dueling",
)
"""The arguments that decide what a weight means."""


class NetworkModule(KeepsArguments, ForwardModule):
    """Observations go through `encoder` and then `memory`; `actor` and `critic` read the result.

    Args:
        hidden_sizes: The hidden layers of the actor and of the critic, which are separate networks. Null means
            [64, 64], or none after an image encoder.
        activation: tanh, relu, elu or silu.
        log_std_init: The first log standard deviation of continuous actions, in units of half their range.
        normalize_observations: Standardise observations with running statistics; never categories, masks
            or pixels.
        encoder: Your own nn.Module in place of the default encoder, as module:Name or as
            {class_path: module:Name, init_args: {...}}. From Python, also a class or a module.
        memory: lstm or gru. Null means none.
        memory_size: Its number of units.
        max_seq_len: The steps that a gradient flows back through memory.
        use_prev_action: Give the networks the previous action.
        use_prev_reward: Give the networks the previous reward.
        frame_stack: Give the networks this many of the latest observations.
        action_tree: How info["valid_action_tree"] limits a MultiDiscrete action: conditional, collapsed or
            none. Null means conditional, if the environment's reset gives a tree.
        allow_nop: If false, id 0 is left out of a tree's last level, unless it is the only choice.
        actions_per_step: How many actions to draw from a tree at each step.
        autoregressive_actions: Let each of those draws depend on the one before it.
        images: Which fields of the observation are images, and get a CNN: a list of keys, true for every box of two
            to four axes, or false for none. Null decides by each one's shape and type.
        mask_key: The name of the environment's action mask, in the observation, in info or as an attribute; a.b
            reaches inside. Null looks under the usual names, and false only under action_mask and action_masks().
    """

    observation_codec: Codec
    action_codec: Codec
    preprocessor: Preprocessor
    has_critic = True
    _saved_images: list[str] | None = None  # the paths of a checkpoint's images, which no rule may overturn

    def __init__(
        self,
        hidden_sizes: Sequence[int] | None = None,
        activation: str = "tanh",
        log_std_init: float = -0.5,
        normalize_observations: bool = True,
        encoder: Any = None,
        memory: str | None = None,
        memory_size: int = 64,
        max_seq_len: int = 20,
        use_prev_action: bool = False,
        use_prev_reward: bool = False,
        frame_stack: int = 1,
        action_tree: str | None = None,
        allow_nop: bool = True,
        actions_per_step: int = 1,
        autoregressive_actions: bool = False,
        images: bool | list[str] | None = None,
        mask_key: bool | str | None = None,
    ) -> None:
        super().__init__()
        self.hidden_sizes = None if hidden_sizes is None else layer_sizes("hidden_sizes", hidden_sizes)
        self.activation = choice("activation", activation, ACTIVATIONS)
        self.log_std_init = number("log_std_init", log_std_init, -20, 20)
        self.normalize_observations = flag("normalize_observations", normalize_observations)
        self.__dict__["encoder_setting"] = encoder  # a module must be registered only once, as `encoder`
        self.memory_kind = None if memory is None else choice("memory", memory, ("lstm", "gru"))
        self.memory_size = count("memory_size", memory_size, 1, 2**13)
        self.max_seq_len = count("max_seq_len", max_seq_len)
        self.use_prev_action = flag("use_prev_action", use_prev_action)
        self.use_prev_reward = flag("use_prev_reward", use_prev_reward)
        self.frame_stack = count("frame_stack", frame_stack, 1, 2**10)
        self.allow_nop = flag("allow_nop", allow_nop)
        self.actions_per_step = count("actions_per_step", actions_per_step, 1, 2**10)
        self.autoregressive_actions = flag("autoregressive_actions", autoregressive_actions)
        if action_tree is None and (actions_per_step > 1 or not allow_nop):
            action_tree = "conditional"
        self.action_tree = None if action_tree is None else choice("action_tree", action_tree, TREE_MODES)
        if autoregressive_actions and actions_per_step == 1:
            raise ConfigError(
                "autoregressive_actions links the draws of one step, so actions_per_step must be above 1."
            )
        if action_tree == "none" and not allow_nop:
            raise ConfigError("allow_nop=False is a mask, and action_tree='none' masks nothing. Change one of them.")
        is_list = isinstance(images, list | tuple) and all(isinstance(key, str) for key in images)
        if not (is_list or isinstance(images, bool | None)):
            raise ConfigError(f"images must be true, false or a list of keys such as [camera], but it is {images!r}.")
        if not (mask_key is None or mask_key is False or (isinstance(mask_key, str) and mask_key)):
            raise ConfigError(f"mask_key must be a name, false or null, but it is {mask_key!r}.")
        self.images: Images = images
        self.mask_key: MaskKey = mask_key
        self.observation_space: gym.Space[Any] | None = None
        self.action_space: gym.Space[Any] | None = None
        self.critic = None
        self.memory = None
        self.reward_scale = RewardScale()

    def set_spaces(
        self, observation_space: gym.Space[Any], action_space: gym.Space[Any], source: str = "the environment"
    ) -> None:
        """Build the policy for these spaces, or, if it is built, refuse any that it does not fit."""
        if self.observation_space is None:
            return self._build_for(observation_space, action_space)
        seen = codec_for(narrowed_like(observation_space, self.observation_space), "obs", self.image_paths())
        acted = codec_for(action_space, "actions")
        if seen.signature() != self.observation_codec.signature():
            raise _misfit("observation", self.observation_space, source, observation_space)
        if acted.describe() != self.action_codec.describe():
            raise _misfit("action", self.action_space, source, action_space)

    def _build_for(self, observation_space: gym.Space[Any], action_space: gym.Space[Any]) -> None:
        if early := [name for name in ("encoder", "actor", "critic") if getattr(self, name, None) is not None]:
            raise ConfigError(
                f"{type(self).__name__} sets self.{early[0]} before the spaces are known, and build() would "
                "replace it. Set it in build(), after super().build()."
            )
        images = self.images if self._saved_images is None else self._saved_images
        self.observation_codec = codec_for(observation_space, "obs", images)
        if self._saved_images is None:
            _check_images(self.images, self.observation_codec)
        self.action_codec = codec_for(action_space, "actions")
        self.observation_space, self.action_space = observation_space, action_space
        try:
            self._build_all()
        except Exception:
            self._forget_networks()
            raise

    def _forget_networks(self) -> None:
        self.observation_space = self.action_space = None
        for name in ("encoder", "actor", "critic"):
            setattr(self, name, None)

    def preprocessors(self) -> dict[str, Preprocessor]:
        """By the column of a rollout that each converts."""
        return {"obs": self.preprocessor}

    def image_paths(self) -> list[str]:
        """The fields that are taken for images."""
        leaves = [leaf for each in self.preprocessors().values() for leaf in leaves_of(each.codec)]
        return [leaf.path for leaf in leaves if leaf.kind == "image"]

    def take_images(self, paths: Sequence[str]) -> None:
        """Take the same fields for images as saved weights did. Networks that were built otherwise are built anew."""
        if self.observation_space is None or self.action_space is None:
            self._saved_images = list(paths)
            return
        leaves = [leaf for each in self.preprocessors().values() for leaf in leaves_of(each.codec)]
        if any((leaf.kind == "image") != (leaf.path in paths) for leaf in leaves):
            spaces, self._saved_images = (self.observation_space, self.action_space), list(paths)
            self._forget_networks()
            self._build_for(*spaces)

    def refuse_other_networks(self, description: Mapping[str, Any]) -> None:
        """Stop if an option of this built policy would give a checkpoint's weights another meaning."""
        kind, saved = description["policy"]["class"].rpartition(".")[2], network_options_of(description)
        if "networks" not in description and kind == type(self).__name__:  # what it was not given had its default
            saved = {name: _default_of(type(self), name) for name in self._init_args if name in NETWORK_OPTIONS} | saved
        # The shapes of the weights tell of hidden_sizes, and a tree's mode only limits what is drawn.
        own = {k: v for k, v in self.network_options().items() if k not in ("hidden_sizes", "action_tree")}
        if self.images is not None:
            chosen = codec_for(self.observation_space, "obs", self.images)  # type: ignore[arg-type]
            own["images"], saved["images"] = _image_names(chosen), _image_names(self.observation_codec)
        for name, value in own.items():
            if saved.get(name, value) != value:
                raise CheckpointError(
                    f"The checkpoint's {kind} has {name}={saved[name]!r}, but this {type(self).__name__} has "
                    f"{value!r}. Give it the same, or its weights would mean something else."
                )

    def settle(self, preprocessor: Preprocessor) -> None:
        """`Preprocessor.settle`. A user's own class may read the numbers in a batch, so they move only if they must."""
        was_centred = preprocessor.is_centred
        preprocessor.settle(only_if_lost=not type(self).__module__.startswith("rlpolicy.algorithms."))
        if preprocessor.is_centred and not was_centred and self._trainer is not None:
            paths = ", ".join(path for path, own in preprocessor.normalizers.items() if own.origin is not None)
            self.trainer.print(
                f"In batches, {paths} is measured from its normaliser's origin, as float32 would blur it."
            )

    def store_observations(self, rollout: Batch, learns: bool = True) -> Batch:
        """A collector's rollout, with its raw observations in stored form. All ranks call this together."""
        for name, preprocessor in self.preprocessors().items():
            raw = {key: _each_leaf(Tensor.numpy, rollout[key]) for key in (name, f"new_{name}") if key in rollout}
            if learns:
                for observations in raw.values():
                    preprocessor.observe(observations, rollout["valid"].numpy())
                self.settle(preprocessor)
            rollout.update({key: _each_leaf(torch.from_numpy, preprocessor(value)) for key, value in raw.items()})
        return rollout

    def network_options(self) -> dict[str, Any]:
        """The values of `NETWORK_OPTIONS`, wherever in the chain of constructors they were chosen."""
        own = vars(self) | {"memory": self.memory_kind}
        return {name: own[name] for name in NETWORK_OPTIONS if name in own}

    def require_spaces(self) -> None:
        """Refuse to go on with a policy that has no networks yet."""
        if self.observation_space is None:
            raise ConfigError(
                f"This {type(self).__name__} has no networks yet, because it knows no spaces. Fit it, load it "
                "from a checkpoint, or pass observation_space and action_space."
            )

    def _build_all(self) -> None:
        self.distribution = self._family()
        # An environment may declare one action or a whole step's; the policy draws a whole step's either way.
        self._repeats = self.actions_per_step if len(getattr(self.action_codec, "shape", ())) == 1 else 1
        self.action_columns = self.action_codec.columns * self._repeats
        self.masks = MaskFinder(self.mask_key, self.action_codec, self.action_columns)
        memory = {None: 0, "gru": 1, "lstm": 2}[self.memory_kind] * (self.memory_size,)
        previous = len(self.action_columns) * self.use_prev_action
        self.history = History(memory, previous, self.use_prev_reward, self.frame_stack, bool(self.team_agents))
        self.build()
        self.preprocessor = Preprocessor(self.observation_codec, self.encoder, asks=self.images is None)

    def _family(self) -> Family:
        space, draws = self.action_space, self.actions_per_step
        if isinstance(space, gym.spaces.MultiDiscrete) and not space.start.any():
            sizes = space.nvec.reshape(-1, space.shape[-1])
            if space.nvec.ndim == 1 or (1 < draws == len(sizes) and (sizes == sizes[0]).all()):
                mode = self.action_tree or "conditional"
                return TreeCategorical(sizes[0].tolist(), mode, self.allow_nop, draws, self.autoregressive_actions)
        if self.action_tree is not None:
            raise ConfigError(
                "action_tree, allow_nop and actions_per_step need a MultiDiscrete action space that starts at 0, "
                f"with one axis or with one row for each of actions_per_step, but it is {space}."
            )
        return family_for(self.action_codec.columns, self.action_codec.kind == "category")

    def build(self) -> None:
        """Create `encoder`, `memory`, `actor` and `critic`, once the spaces and `distribution` are known."""
        if self.encoder_setting is None:
            self.encoder = encoder_for(self.observation_codec, self.normalize_observations, self.frame_stack)
        else:
            self.encoder = custom_encoder(self.encoder_setting, self.observation_space)  # type: ignore[arg-type]
        width = self._output_width(self.encoder, "encoder") + self.use_prev_reward + len(self.team_agents)
        if self.use_prev_action:
            self.action_features = ColumnFeatures(self.action_columns)
            width += self.action_features.out_features
        if self.memory_kind is not None:
            self.memory = Memory(self.memory_kind, width, self.memory_size)
            width += self.memory_size
        sizes = self.hidden_sizes
        if sizes is None:  # an image encoder is already a deep network, which the actor and the critic share
            sizes = [] if isinstance(self.encoder, ImageEncoder) else [64, 64]
        self.actor = self.default_actor(width, sizes)
        if self.has_critic:
            self.critic = value_layers(width, sizes, self.activation, outputs=1, gain=1)

    def default_actor(self, in_features: int, sizes: Sequence[int]) -> nn.Module:
        """The network from features to the distribution's inputs."""
        head = action_head([in_features, *sizes][-1], self.distribution, self.log_std_init)
        return nn.Sequential(*hidden_layers(in_features, sizes, self.activation), head)

    def blank_observations(self, rows: int) -> Any:
        """Stored observations of zeros, as tensors."""
        return tree_map(torch.from_numpy, as_tree(self.observation_codec.allocate(rows)))

    def _output_width(self, module: nn.Module, name: str) -> int:
        """Run a module on blank observations, which also sizes any lazy layers."""
        blank = self.blank_observations(2)
        obs = self.history.recall(blank, self.history.initial(blank), None)["obs"]
        before = dict(module.named_parameters())
        try:
            with self.acting():
                output = module(obs)
        except Exception as error:
            shapes = tree_map(lambda leaf: f"{leaf.dtype}{list(leaf.shape)}", obs)
            raise ConfigError(
                f"The {name} failed on a batch of two observations, {shapes}: {summarize(error)}"
            ) from error
        refuse_new_parameters(module, before)
        if not isinstance(output, Tensor) or output.dim() != 2 or len(output) != 2:
            raise ConfigError(
                f"The {name} must return a [row, features] tensor, but for two rows it gave {output!r:.80}."
            )
        return output.shape[1]

    def ids_of(self, agents: Sequence[Any]) -> list[int]:
        """Each agent's place in `team_agents`. A whole team under other names is taken in its order."""
        names = [str(agent) for agent in agents]
        if strangers := [name for name in names if name not in self.team_agents]:
            if len(strangers) == len(set(names)) == len(self.team_agents) == len(names):
                return list(range(len(names)))
            raise ConfigError(
                f"The policy was built for the agents {listed(self.team_agents)}, not for {listed(strangers)}."
            )
        return [self.team_agents.index(name) for name in names]

    def decode_actions(self, actions: np.ndarray) -> Any:
        """Drawn actions as a batch that the environment takes."""
        if self._repeats == 1:
            return self.action_codec.decode(actions)
        each = self.action_codec.decode(actions.reshape(len(actions) * self._repeats, -1))
        return each.reshape(len(actions), self._repeats, -1)

    def encode_actions(self, batch: Any) -> np.ndarray:
        """The inverse of `decode_actions`, as float32 `[row, column]`."""
        return self.action_codec.encode_actions(self.action_codec.join(batch)).reshape(-1, len(self.action_columns))


def network_options_of(description: Mapping[str, Any]) -> dict[str, Any]:
    """A saved policy's `network_options`. Before format 3, only its arguments tell of them."""
    saved = description.get("networks", description["policy"]["init_args"])
    return {name: saved[name] for name in NETWORK_OPTIONS if name in saved}


def _default_of(cls: type, option: str) -> Any:
    signatures = (inspect.signature(vars(base)["__init__"]) for base in cls.__mro__ if "__init__" in vars(base))
    return next((each.parameters[option].default for each in signatures if option in each.parameters), None)


def _each_leaf(function: Callable[[Any], Any], tree: Any) -> Any:
    return tree_map(function, tree) if isinstance(tree, dict | tuple) else function(tree)


def _image_names(codec: Codec) -> list[str]:
    return [field_name(leaf.path) for leaf in leaves_of(codec) if leaf.kind == "image"]


def _check_images(images: Images, codec: Codec) -> None:
    """Refuse an `images` that asks for something which the space lacks."""
    found, fields = _image_names(codec), [field_name(leaf.path) for leaf in leaves_of(codec)]
    if images is True and not found:
        raise ConfigError(f"images is true, but {codec.space!r:.200} has no Box of two to four axes.")
    for name in images if isinstance(images, list | tuple) else ():
        if name not in fields:
            raise ConfigError(
                f"images names {name!r}, but the fields are: {listed(fields)}.{did_you_mean(name, fields)}"
            )
        if name not in found:
            raise ConfigError(f"images names {name!r}, which is no Box of two to four axes.")


def _misfit(kind: str, own: Any, source: str, other: Any) -> ConfigError:
    return ConfigError(
        f"The policy's {kind} space is {own}, but that of {source} is {other}. "
        "Use the environment, env_kwargs and wrappers that the policy was trained with."
    )
