"""The contract suites' cases. A new algorithm adds a line here, and a column in docs/algorithms/index.md."""

import rlpolicy as rp
from tests.games import Nim, Squad
from tests.toys import Masked


def reinforce(policy, batch):
    return -rp.masked_mean(policy.action_distribution(batch).logp(batch["actions"]) * batch["rewards"], batch["valid"])


Built = rp.build_policy("Built", reinforce)

ALGORITHMS = {
    "ppo discrete": (rp.PPO, {}, "CartPole-v1"),
    "ppo continuous": (rp.PPO, {}, "Pendulum-v1"),
    "ppo masked dict": (rp.PPO, {}, lambda: Masked("obs")),
    "ppo recurrent masked": (rp.PPO, {"memory": "lstm", "max_seq_len": 3, "use_prev_action": True}, Masked),
    "appo recurrent masked": (rp.APPO, {"memory": "gru", "max_seq_len": 3}, Masked),
    "dqn masked": (rp.DQN, {"target_update_every": 3}, lambda: Masked("obs")),
    "dqn recurrent": (rp.DQN, {"memory": "gru", "max_seq_len": 2, "dueling": False}, "CartPole-v1"),
    "sac": (rp.SAC, {"hidden_sizes": [16]}, "Pendulum-v1"),
    "td3": (rp.TD3, {"hidden_sizes": [16]}, "Pendulum-v1"),
    "sac discrete recurrent": (rp.SAC, {"hidden_sizes": [8], "memory": "gru", "max_seq_len": 2}, Masked),
    "tqc": (rp.TQC, {"hidden_sizes": [8], "quantiles": 4}, "Pendulum-v1"),
    "qrdqn masked": (rp.QRDQN, {"hidden_sizes": [8], "quantiles": 3, "target_update_every": 3}, Masked),
    "pqn": (rp.PQN, {"hidden_sizes": [8]}, "CartPole-v1"),
    "td3bc": (rp.TD3BC, {"hidden_sizes": [8]}, "Pendulum-v1"),
    "bc recurrent masked": (rp.BC, {"memory": "gru", "max_seq_len": 2}, Masked),
    "marwil": (rp.MARWIL, {}, "Pendulum-v1"),
    "iql masked": (rp.IQL, {"hidden_sizes": [16]}, lambda: Masked("obs")),
    "cql discrete masked": (rp.CQL, {"hidden_sizes": [16]}, Masked),
    "cql continuous": (rp.CQL, {"hidden_sizes": [16], "action_samples": 2}, "Pendulum-v1"),
    "built": (Built, {}, "Pendulum-v1"),
}

TINY_Q = {"hidden_sizes": [8], "memory_size": 4, "target_update_every": 3}
TEAMS = {
    "coma": (lambda: rp.COMA(lr=0.01, max_seq_len=2, target_update_every=4), lambda: Squad(length=3, masked=True)),
    "mappo": (lambda: rp.MAPPO(lr=0.01, memory="lstm", max_seq_len=2), lambda: Squad(length=3, masked=True)),
    "qmix": (lambda: rp.QMIX(lambda_=0.5, max_seq_len=2, **TINY_Q), lambda: Squad(length=3, masked=True)),
    "vdn": (lambda: rp.VDN(memory=None, **TINY_Q), lambda: Squad(length=3, masked=True)),
    "several": (lambda: rp.MultiAgent({"first": rp.PPO(lr=0.01), "second": rp.COMA(memory=None, grad_clip=1e-3)}), Nim),
}
EXPORTED = ("coma", "mappo", "qmix", "vdn")
