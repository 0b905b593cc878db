"""One file for each algorithm."""

from rlpolicy.algorithms.ppo import PPO

ALGORITHMS = {"PPO": PPO}
