"""Reinforcement learning in pure PyTorch on Lightning."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from rlpolicy.garbage import gc_paused
from rlpolicy.version import __version__ as __version__

if TYPE_CHECKING:
    from rlpolicy.algorithms.appo import APPO as APPO
    from rlpolicy.algorithms.bc import BC as BC
    from rlpolicy.algorithms.coma import COMA as COMA
    from rlpolicy.algorithms.cql import CQL as CQL
    from rlpolicy.algorithms.dqn import DQN as DQN
    from rlpolicy.algorithms.iql import IQL as IQL
    from rlpolicy.algorithms.mappo import MAPPO as MAPPO
    from rlpolicy.algorithms.marwil import MARWIL as MARWIL
    from rlpolicy.algorithms.ppo import PPO as PPO
    from rlpolicy.algorithms.pqn import PQN as PQN
    from rlpolicy.algorithms.qmix import QMIX as QMIX
    from rlpolicy.algorithms.qrdqn import QRDQN as QRDQN
    from rlpolicy.algorithms.sac import SAC as SAC
    from rlpolicy.algorithms.td3 import TD3 as TD3
    from rlpolicy.algorithms.td3bc import TD3BC as TD3BC
    from rlpolicy.algorithms.tqc import TQC as TQC
    from rlpolicy.algorithms.vdn import VDN as VDN
    from rlpolicy.batch import Batch as Batch
    from rlpolicy.callbacks.evaluation import OffPolicyEstimation as OffPolicyEstimation
    from rlpolicy.collect.hooks import Callback as Callback
    from rlpolicy.collect.rollout import EpisodeResult as EpisodeResult
    from rlpolicy.collect.rollout import Rollout as Rollout
    from rlpolicy.data.offline.module import OfflineDataModule as OfflineDataModule
    from rlpolicy.data.offline.prelearner import PreLearner as PreLearner
    from rlpolicy.data.replay import ReplayDataModule as ReplayDataModule
    from rlpolicy.data.rollout import RolloutDataModule as RolloutDataModule
    from rlpolicy.envs.rllib import MultiAgentEnv as MultiAgentEnv
    from rlpolicy.errors import CheckpointError as CheckpointError
    from rlpolicy.errors import ConfigError as ConfigError
    from rlpolicy.errors import DataError as DataError
    from rlpolicy.errors import EnvError as EnvError
    from rlpolicy.errors import NonFiniteError as NonFiniteError
    from rlpolicy.errors import RLPolicyError as RLPolicyError
    from rlpolicy.errors import StorageError as StorageError
    from rlpolicy.evaluation.checking import check_env as check_env
    from rlpolicy.evaluation.comparison import Comparison as Comparison
    from rlpolicy.evaluation.comparison import compare as compare
    from rlpolicy.evaluation.estimation import Estimate as Estimate
    from rlpolicy.evaluation.estimation import Estimates as Estimates
    from rlpolicy.evaluation.estimation import estimate as estimate
    from rlpolicy.evaluation.evaluate import evaluate as evaluate
    from rlpolicy.evaluation.evaluator import Evaluator as Evaluator
    from rlpolicy.evaluation.recording import record as record
    from rlpolicy.evaluation.result import Evaluation as Evaluation
    from rlpolicy.formats.episodes import Episode as Episode
    from rlpolicy.formats.episodes import Episodes as Episodes
    from rlpolicy.formats.reading import read_episodes as read_episodes
    from rlpolicy.functional.losses import masked_mean as masked_mean
    from rlpolicy.functional.returns import lambda_returns as lambda_returns
    from rlpolicy.loading import load as load
    from rlpolicy.loading import warm_start as warm_start
    from rlpolicy.multiagent.container import MultiAgent as MultiAgent
    from rlpolicy.multiagent.opponents import PastVersions as PastVersions
    from rlpolicy.policy.builder import build_policy as build_policy
    from rlpolicy.policy.exploration import Exploration as Exploration
    from rlpolicy.policy.policy import Policy as Policy
    from rlpolicy.policy.script import Decision as Decision
    from rlpolicy.policy.team import TeamOffPolicy as TeamOffPolicy
    from rlpolicy.report.writing import write_report as write_report
    from rlpolicy.strategies.fused import FusedStrategy as FusedStrategy
    from rlpolicy.trainer import Trainer as Trainer

# Names load on first use: importing Lightning takes seconds, which `rlpolicy --help` should not pay.
_HOMES = {
    "APPO": "algorithms.appo",
    "BC": "algorithms.bc",
    "Batch": "batch",
    "COMA": "algorithms.coma",
    "CQL": "algorithms.cql",
    "Callback": "collect.hooks",
    "CheckpointError": "errors",
    "Comparison": "evaluation.comparison",
    "ConfigError": "errors",
    "DQN": "algorithms.dqn",
    "DataError": "errors",
    "Decision": "policy.script",
    "EnvError": "errors",
    "Episode": "formats.episodes",
    "EpisodeResult": "collect.rollout",
    "Episodes": "formats.episodes",
    "Estimate": "evaluation.estimation",
    "Estimates": "evaluation.estimation",
    "Evaluation": "evaluation.result",
    "Exploration": "policy.exploration",
    "FusedStrategy": "strategies.fused",
    "IQL": "algorithms.iql",
    "MAPPO": "algorithms.mappo",
    "MARWIL": "algorithms.marwil",
    "MultiAgent": "multiagent.container",
    "MultiAgentEnv": "envs.rllib",
    "NonFiniteError": "errors",
    "Evaluator": "evaluation.evaluator",
    "OffPolicyEstimation": "callbacks.evaluation",
    "OfflineDataModule": "data.offline.module",
    "PPO": "algorithms.ppo",
    "PQN": "algorithms.pqn",
    "PastVersions": "multiagent.opponents",
    "Policy": "policy.policy",
    "PreLearner": "data.offline.prelearner",
    "QMIX": "algorithms.qmix",
    "QRDQN": "algorithms.qrdqn",
    "RLPolicyError": "errors",
    "StorageError": "errors",
    "ReplayDataModule": "data.replay",
    "Rollout": "collect.rollout",
    "RolloutDataModule": "data.rollout",
    "SAC": "algorithms.sac",
    "TD3": "algorithms.td3",
    "TD3BC": "algorithms.td3bc",
    "TQC": "algorithms.tqc",
    "TeamOffPolicy": "policy.team",
    "Trainer": "trainer",
    "VDN": "algorithms.vdn",
    "build_policy": "policy.builder",
    "check_env": "evaluation.checking",
    "compare": "evaluation.comparison",
    "estimate": "evaluation.estimation",
    "evaluate": "evaluation.evaluate",
    "lambda_returns": "functional.returns",
    "load": "loading",
    "masked_mean": "functional.losses",
    "read_episodes": "formats.reading",
    "record": "evaluation.recording",
    "warm_start": "loading",
    "write_report": "report.writing",
}
__all__ = list(_HOMES)


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module 'rlpolicy' has no attribute {name!r}")
    with gc_paused():
        globals()[name] = getattr(import_module(f"rlpolicy.{_HOMES[name]}"), name)
    return globals()[name]


def __dir__() -> list[str]:
    return sorted({*globals(), *_HOMES})
