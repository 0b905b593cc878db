"""Building a policy's networks, from its options and its spaces."""

from collections.abc import Sequence
from typing import Any

import gymnasium as gym
import numpy as np
import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_map

from rlpolicy.arguments import KeepsArguments, choice, count, flag, layer_sizes, number
from rlpolicy.distributions.base import Family
from rlpolicy.distributions.mixed import family_for
from rlpolicy.distributions.trees import TREE_MODES, TreeCategorical
from rlpolicy.errors import ConfigError, summarize
from rlpolicy.networks.custom import custom_encoder, refuse_new_parameters
from rlpolicy.networks.encoders import ImageEncoder, encoder_for
from rlpolicy.networks.layers import ACTIVATIONS, action_head, hidden_layers, value_layers
from rlpolicy.networks.memory import ColumnFeatures, Memory
from rlpolicy.networks.normalizers import RewardScale
from rlpolicy.policy.forward import ForwardModule
from rlpolicy.policy.history import History
from rlpolicy.spaces.base import Codec
from rlpolicy.spaces.choose import codec_for, narrowed_like
from rlpolicy.spaces.nested import as_tree
from rlpolicy.spaces.roster import listed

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
            or images.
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
    """

    observation_codec: Codec
    action_codec: Codec
    has_critic = True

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
        seen = codec_for(narrowed_like(observation_space, self.observation_space), "obs")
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
        self.observation_codec = codec_for(observation_space, "obs")
        self.action_codec = codec_for(action_space, "actions")
        self.observation_space, self.action_space = observation_space, action_space
        try:
            self._build_all()
        except Exception:
            self.observation_space = self.action_space = None
            for name in ("encoder", "actor", "critic"):
                setattr(self, name, None)
            raise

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
        memory = {None: 0, "gru": 1, "lstm": 2}[self.memory_kind] * (self.memory_size,)
        previous = len(self.action_columns) * self.use_prev_action
        self.history = History(memory, previous, self.use_prev_reward, self.frame_stack, bool(self.team_agents))
        self.build()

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


def _misfit(kind: str, own: Any, source: str, other: Any) -> ConfigError:
    return ConfigError(
        f"The policy's {kind} space is {own}, but that of {source} is {other}. "
        "Use the environment, env_kwargs and wrappers that the policy was trained with."
    )
