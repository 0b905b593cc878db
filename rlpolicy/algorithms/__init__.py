"""One file for each algorithm."""

from rlpolicy.algorithms.coma import COMA
from rlpolicy.algorithms.mappo import MAPPO
from rlpolicy.algorithms.ppo import PPO
from rlpolicy.policy.base import Policy

ALGORITHMS: dict[str, type[Policy]] = {"PPO": PPO, "MAPPO": MAPPO, "COMA": COMA}
