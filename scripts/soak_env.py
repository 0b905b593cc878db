"""The environment that scripts/soak.py breaks. It is apart, so that a worker imports little."""

import os
import signal
import time
from pathlib import Path
from typing import Any

from gymnasium.envs.classic_control import CartPoleEnv


class Fragile(CartPoleEnv):
    """CartPole that raises, crashes or hangs once, when a file in the current folder tells it to."""

    def step(self, action: Any) -> Any:
        try:
            fault = Path("fault").rename(f"fault.{os.getpid()}").read_text()  # only one environment gets it
        except FileNotFoundError:
            return super().step(action)
        if fault == "environment crashes":
            signal.raise_signal(signal.SIGKILL)
        if fault == "environment hangs":
            time.sleep(3600)
        raise RuntimeError("injected")
