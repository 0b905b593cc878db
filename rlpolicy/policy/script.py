"""What a policy that plays by a script is asked."""

from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np


class ScriptInput(NamedTuple):
    """What a script may ask for, by the names of its parameters; and `who`, the agent or environment in a message."""

    obs: Any
    info: Mapping[str, Any]
    action_mask: np.ndarray | None
    agent: Any
    who: Any
