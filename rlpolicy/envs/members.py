"""Temporary."""

from functools import partial
from typing import Any


class Member:  # MOVED: use the methods of EnvGroup
    def __init__(self, envs: Any, name: str) -> None:
        self.name = name
        self.get, self.set = partial(envs.get_attr, name), partial(envs.set_attr, name)
        self.call, self.is_method = partial(envs.call, name), partial(envs.is_method, name)
