"""Reinforcement learning in pure PyTorch on Lightning."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

__version__ = "0.1.0"

if TYPE_CHECKING:
    from rlpolicy.algorithms.coma import COMA as COMA
    from rlpolicy.algorithms.dqn import DQN as DQN
    from rlpolicy.algorithms.mappo import MAPPO as MAPPO
    from rlpolicy.algorithms.ppo import PPO as PPO
    from rlpolicy.algorithms.sac import SAC as SAC
    from rlpolicy.algorithms.td3 import TD3 as TD3
    from rlpolicy.batch import Batch as Batch
    from rlpolicy.data.replay import ReplayDataModule as ReplayDataModule
    from rlpolicy.data.rollout import RolloutDataModule as RolloutDataModule
    from rlpolicy.errors import CheckpointError as CheckpointError
    from rlpolicy.errors import ConfigError as ConfigError
    from rlpolicy.errors import DataError as DataError
    from rlpolicy.errors import EnvError as EnvError
    from rlpolicy.errors import NonFiniteError as NonFiniteError
    from rlpolicy.errors import RLPolicyError as RLPolicyError
    from rlpolicy.evaluation.evaluate import evaluate as evaluate
    from rlpolicy.evaluation.result import Evaluation as Evaluation
    from rlpolicy.functional.masked import masked_mean as masked_mean
    from rlpolicy.functional.returns import lambda_returns as lambda_returns
    from rlpolicy.loading import load as load
    from rlpolicy.multiagent.container import MultiAgent as MultiAgent
    from rlpolicy.multiagent.opponents import PastVersions as PastVersions
    from rlpolicy.policy.base import Policy as Policy
    from rlpolicy.policy.builder import build_policy as build_policy
    from rlpolicy.policy.exploration import Exploration as Exploration
    from rlpolicy.strategies.fused import FusedStrategy as FusedStrategy
    from rlpolicy.trainer import Trainer as Trainer

# Names load on first use: importing Lightning takes seconds, which `rlpolicy --help` should not pay.
_HOMES = {
    "Batch": "batch",
    "COMA": "algorithms.coma",
    "CheckpointError": "errors",
    "ConfigError": "errors",
    "DQN": "algorithms.dqn",
    "DataError": "errors",
    "EnvError": "errors",
    "Evaluation": "evaluation.result",
    "FusedStrategy": "strategies.fused",
    "MAPPO": "algorithms.mappo",
    "MultiAgent": "multiagent.container",
    "NonFiniteError": "errors",
    "PPO": "algorithms.ppo",
    "PastVersions": "multiagent.opponents",
    "Policy": "policy.base",
    "RLPolicyError": "errors",
    "ReplayDataModule": "data.replay",
    "RolloutDataModule": "data.rollout",
    "SAC": "algorithms.sac",
    "TD3": "algorithms.td3",
    "Trainer": "trainer",
    "build_policy": "policy.builder",
    "Exploration": "policy.exploration",
    "lambda_returns": "functional.returns",
    "evaluate": "evaluation.evaluate",
    "load": "loading",
    "masked_mean": "functional.masked",
}
__all__ = list(_HOMES)


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module 'rlpolicy' has no attribute {name!r}")
    globals()[name] = getattr(import_module(f"rlpolicy.{_HOMES[name]}"), name)
    return globals()[name]


def __dir__() -> list[str]:
    return sorted({*globals(), *_HOMES})
