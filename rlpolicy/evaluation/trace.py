"""An episode's decisions as lines of text."""

import math
from collections.abc import Mapping
from typing import Any, TextIO

import numpy as np

from rlpolicy.batch import MASK
from rlpolicy.distributions.masks import MASK_KEY
from rlpolicy.errors import printable
from rlpolicy.evaluation.scenarios import Scenario
from rlpolicy.evaluation.tables import flattened
from rlpolicy.evaluation.tracks import Track

_MOST_NUMBERS = 24


def _shown(value: Any) -> str:
    """An observation or an action in a few words. Of an image, only the shape is of use."""
    if isinstance(value, Mapping):
        return " ".join(f"{key}={_shown(part)}" for key, part in flattened(value).items() if key != MASK_KEY)
    if isinstance(value, tuple):
        return f"({', '.join(map(_shown, value[:_MOST_NUMBERS]))}{', …' * (len(value) > _MOST_NUMBERS)})"
    try:
        array = np.asarray(value)
    except ValueError:  # entities of unequal shapes
        return _shown(tuple(value))
    if array.dtype.kind not in "biuf":
        return f"{value!r:.80}"
    if array.size > _MOST_NUMBERS:
        return f"<{'×'.join(map(str, array.shape))} numbers>"
    numbers = " ".join(
        f"{number:.6g}" if array.dtype.kind == "f" else f"{number:d}" for number in array.ravel().tolist()
    )
    return numbers if array.size == 1 else f"[{numbers}]"


class Trace:
    """A sink that prints each episode as it ends."""

    def __init__(self, stream: TextIO, scenarios: list[Scenario]) -> None:
        self._stream, self._scenarios = stream, scenarios

    def __call__(self, tracks: list[Track]) -> None:
        number = tracks[0].episode
        scenario = self._scenarios[number]
        title = scenario.title(number)
        lines = [f"E{title[1:]}, seed {scenario.seed}" + (f", {_shown(scenario.options)}" if scenario.options else "")]
        total = 0.0
        for track, step in sorted(((t, step) for t in tracks for step in t.steps), key=lambda pair: pair[1]["time"]):
            total += step["rewards"]
            who = "" if track.agent is None else f" {track.agent}"
            notes = [f"p={math.exp(logp):.3g}"] if (logp := step.get("action_logp", 0)) < 0 else []
            notes = [] if "policy_actions" in step else notes  # a density would be taken for a probability
            notes += [f"{step[MASK].sum()} of {step[MASK].size} allowed"] if MASK in step else []
            action = _shown(step["actions"]) + (f" ({', '.join(notes)})" if notes else "")
            figures = f"reward {step['rewards']:.6g}, total {total:.6g}"
            lines.append(f"{step['time'] + 1:>5}{who}  {_shown(step['obs'])}  ->  action {action}  {figures}")
        ending = "Terminated" if all(track.terminated for track in tracks) else "Truncated"
        lines.append(f"{ending}, with a return of {total:.6g}.")
        print("\n".join(map(printable, lines)), end="\n\n", file=self._stream)
