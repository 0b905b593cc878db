"""Finding out whether environments mostly wait, as for a simulator on another machine."""

import sys
import time
from collections.abc import Sequence
from typing import Any, NamedTuple

_TIMED_STEPS = 32
_SLOW_STEP_SECONDS = 0.002


class StepTimes(NamedTuple):
    """Sums over some steps. Time counts as `waited` only if the process slept, not if it merely lacked a core."""

    steps: int = 0
    seconds: float = 0.0
    waited: float = 0.0


def _sleeps() -> int:
    if sys.platform == "win32":  # which has no runners
        return 0
    import resource

    return resource.getrusage(getattr(resource, "RUSAGE_THREAD", resource.RUSAGE_SELF)).ru_nvcsw


class StepTimer:
    """Forwards `reset` and `step` to an environment, and times its first steps."""

    def __init__(self, target: Any) -> None:
        self._target, self._is_timing, self.times = target, True, StepTimes()

    def reset(self, **how: Any) -> Any:
        """What the environment's `reset` returns."""
        return self._target.reset(**how)

    def step(self, action: Any) -> Any:
        """What the environment's `step` returns."""
        if not self._is_timing:
            return self._target.step(action)
        sleeps, began, computed = _sleeps(), time.perf_counter(), time.process_time()
        result = self._target.step(action)
        seconds, (steps, total, waited) = time.perf_counter() - began, self.times
        if _sleeps() > sleeps:
            waited += max(seconds - (time.process_time() - computed), 0)
        self.times, self._is_timing = StepTimes(steps + 1, total + seconds, waited), steps + 1 < _TIMED_STEPS
        return result


def runners_hint(times: Sequence[StepTimes], processes: int) -> str | None:
    """What to tell the user if environments that share so many processes would gain from one each."""
    steps, seconds, waited = map(sum, zip(*times, strict=True))
    if len(times) <= processes or seconds <= steps * _SLOW_STEP_SECONDS or waited < 0.6 * seconds:
        return None
    return (
        f"A step takes {1000 * seconds / steps:.0f} ms, and {waited / seconds:.0%} of that is waiting. Unless the "
        "simulator is using this machine's cores, give each environment a runner, even if that is more runners than "
        f"cores: --data.vectorization runners --data.num_workers {len(times)}"
    )
