"""One file for each algorithm."""

from rlpolicy.algorithms.appo import APPO
from rlpolicy.algorithms.bc import BC
from rlpolicy.algorithms.coma import COMA
from rlpolicy.algorithms.cql import CQL
from rlpolicy.algorithms.dqn import DQN
from rlpolicy.algorithms.iql import IQL
from rlpolicy.algorithms.mappo import MAPPO
from rlpolicy.algorithms.marwil import MARWIL
from rlpolicy.algorithms.ppo import PPO
from rlpolicy.algorithms.pqn import PQN
from rlpolicy.algorithms.qmix import QMIX
from rlpolicy.algorithms.qrdqn import QRDQN
from rlpolicy.algorithms.sac import SAC
from rlpolicy.algorithms.td3 import TD3
from rlpolicy.algorithms.td3bc import TD3BC
from rlpolicy.algorithms.tqc import TQC
from rlpolicy.algorithms.vdn import VDN
from rlpolicy.policy.policy import Policy

ALGORITHMS: dict[str, type[Policy]] = {
    cls.__name__: cls
    for cls in (PPO, APPO, PQN, DQN, QRDQN, SAC, TQC, TD3, MAPPO, COMA, VDN, QMIX, BC, MARWIL, IQL, CQL, TD3BC)
}
