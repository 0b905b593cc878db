"""The tasks of the scores benchmark: how each is trained and scored, and what it should reach."""

from dataclasses import dataclass

from rlpolicy.cli.config import read_config


@dataclass(frozen=True)
class Task:
    """One row of the table.

    Attributes:
        name: A shipped config.
        title: The algorithm and the task, as the table shows them.
        bar: The mean score under which the benchmark fails, as a guard against regressions.
        reference: A score to compare with, and its source in brackets; or "none".
        seeds: How many, counted from 0.
        episodes: Greedy evaluation episodes for each seed.
        data: The folder of recordings to learn from.
        opponent: Score the share of episodes won against this.
        worst_seat: Score that share from the seat where it is lowest.
        success: Score the share of episodes that end in success.
        expert: A function, as module:name, that plays ten episodes for each seed as its demonstrations.
        agents: Divide returns by this, for a score per agent.
        every_seed: The bar holds for the worst seed, and not for the mean.
    """

    name: str
    title: str
    bar: float
    reference: str
    seeds: int = 5
    episodes: int = 100
    data: str | None = None
    opponent: str | None = None
    worst_seat: bool = False
    success: bool = False
    expert: str | None = None
    agents: int = 1
    every_seed: bool = False

    @property
    def steps(self) -> int:
        return read_config(self.name)["total_steps"]

    @property
    def reference_score(self) -> float | None:
        if self.reference == "none":
            return None
        return float(self.reference.split()[0].replace(",", "").replace("−", "-"))


CARTPOLE_LOGS, PENDULUM_LOGS = "ray-cartpole-v1-large", "ray-pendulum-v1-enormous"

TUNED = [
    Task("ppo/cartpole", "PPO, CartPole-v1", 495, "500 (Zoo)"),
    Task("ppo/pendulum", "PPO, Pendulum-v1", -200, "none"),
    Task("ppo/harvest", "PPO with action trees, Harvest", 5.5, "6 (the best policy)"),
    Task("ppo/lunarlander", "PPO, LunarLander-v3", 234, "242 (Zoo)", seeds=3),
    Task("ppo/halfcheetah", "PPO, HalfCheetah-v5", 5000, "5,784 (Tianshou)", seeds=3, episodes=20),
    Task("ppo/hopper", "PPO, Hopper-v5", 2380, "2,609 (Tianshou)", seeds=3, episodes=20),
    Task("ppo/minigrid_doorkey", "PPO, MiniGrid-DoorKey-5x5", 0.95, "0.964 (Zoo)"),
    Task("ppo/cartpole_no_velocity", "PPO with LSTM, CartPole without velocities", 475, "500 (Zoo)", episodes=50),
    Task("ppo/pendulum_no_velocity", "PPO with LSTM, Pendulum without velocity", -250, "−218 (Zoo)"),
    Task(
        "ppo/connect_four",
        "PPO self-play, connect four, share won",
        0.8,
        "0.86 (PettingZoo)",
        episodes=1000,
        opponent="random",
    ),
    Task(
        "ppo/connect_four_strong",
        "PPO self-play, connect four, share won against a script from the worse seat",
        0.7,
        "none",
        seeds=3,
        episodes=1000,
        opponent="rlpolicy.envs.connect_four:win_or_block",
        worst_seat=True,
        every_seed=True,
    ),
    Task("appo/halfcheetah", "APPO with a lag of 1, HalfCheetah-v5", 5000, "5,150 (our PPO)", 3, 20),
    Task("pqn/cartpole", "PQN, CartPole-v1", 475, "495 (CleanRL)"),
    Task("dqn/cartpole", "DQN, CartPole-v1", 475, "500 (Zoo)"),
    Task("dqn/lunarlander", "DQN, LunarLander-v3", 165, "195 (Zoo)"),
    Task("qrdqn/acrobot", "QR-DQN, Acrobot-v1", -85, "−69 (Zoo)"),
    Task("sac/pendulum", "SAC, Pendulum-v1", -170, "−157 (Zoo)"),
    Task("sac/cartpole", "Discrete SAC, CartPole-v1", 475, "none"),
    Task("sac/pendulum_no_velocity", "SAC with LSTM, Pendulum without velocity", -200, "−218 (Zoo's PPO with LSTM)"),
    Task("tqc/pendulum", "TQC, Pendulum-v1", -170, "−151 (Zoo)"),
    Task("td3/pendulum", "TD3, Pendulum-v1", -170, "−152 (Zoo)"),
    Task("sac/reach", "SAC alone, Reach, share reached", 0, "none", success=True),
    Task("sac/reach_hindsight", "SAC with hindsight, Reach, share reached", 0.95, "none", success=True),
    Task(
        "sac/reach_demonstrations",
        "SAC with ten demonstrations, Reach, share reached",
        0.95,
        "none",
        success=True,
        expert="rlpolicy.envs.reach:expert",
    ),
    Task("sac/fetch_reach", "SAC with hindsight, FetchReach-v4, share reached", 0.95, "none", success=True),
    Task("ppo/two_cartpoles", "Independent PPO, two CartPoles, summed", 900, "none", episodes=50),
    Task("mappo/simple_spread", "MAPPO, simple_spread, per agent", -20, "−19.5 (XuanCe)", 3, 300, agents=3),
    Task("coma/simple_spread", "COMA, simple_spread, per agent", -20, "−19.3 (XuanCe's VDN)", 3, 300, agents=3),
    Task("coma/two_step", "COMA, the two-step game", 7, "8 (the best policy)", episodes=5, every_seed=True),
    Task("vdn/simple_spread", "VDN, simple_spread, per agent", -19, "−19.3 (XuanCe)", 3, 300, agents=3),
    Task("qmix/simple_spread", "QMIX, simple_spread, per agent", -19, "−19.3 (XuanCe's VDN)", 3, 300, agents=3),
    Task("vdn/two_step", "VDN, the two-step game", 7, "7 (the QMIX paper)", episodes=5, every_seed=True),
    Task("qmix/two_step", "QMIX, the two-step game", 8, "8 (its paper)", episodes=5, every_seed=True),
    Task("bc/cartpole", "BC, CartPole recordings", 350, "350 (RLlib's pass mark)", data=CARTPOLE_LOGS),
    Task("marwil/cartpole", "MARWIL, CartPole recordings", 250, "250 (RLlib's pass mark)", data=CARTPOLE_LOGS),
    Task("td3bc/pendulum", "TD3+BC, Pendulum recordings", -200, "none", data=PENDULUM_LOGS),
    Task("iql/pendulum", "IQL, Pendulum recordings", -200, "−200 (RLlib's pass mark)", data=PENDULUM_LOGS),
    Task(
        "cql/pendulum",
        "CQL, Pendulum recordings",
        -200,
        "−700 (RLlib's pass mark)",
        data=PENDULUM_LOGS,
        every_seed=True,
    ),
]
TASKS = {task.name: task for task in TUNED}
