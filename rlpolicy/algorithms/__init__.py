"""One file for each algorithm."""

from rlpolicy.algorithms.coma import COMA
from rlpolicy.algorithms.dqn import DQN
from rlpolicy.algorithms.mappo import MAPPO
from rlpolicy.algorithms.ppo import PPO
from rlpolicy.algorithms.sac import SAC
from rlpolicy.algorithms.td3 import TD3
from rlpolicy.policy.base import Policy

ALGORITHMS: dict[str, type[Policy]] = {"PPO": PPO, "DQN": DQN, "SAC": SAC, "TD3": TD3, "MAPPO": MAPPO, "COMA": COMA}
