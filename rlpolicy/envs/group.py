"""What any group of environments offers, wherever they live and whatever kind they are."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from typing import Any


class Group(ABC):
    """The base of `Envs` and `AgentEnvs`.

    Attributes:
        resumed_at: The steps that each environment's episode had taken when a checkpoint brought it back.
    """

    resumed_at: Sequence[int] = ()

    @abstractmethod
    def built(self) -> list[Any]:
        """The objects in this process, with their wrappers: each environment, or one vector environment."""

    def apply(self, function: Callable[..., Any], arguments: Sequence[Any] | None = None) -> list[Any]:
        """`function(env)`, or `function(env, arguments[i])`, for each built environment, in its own process.

        The function, its arguments and its results must be picklable.
        """
        if arguments is None:
            return [function(env) for env in self.built()]
        return [function(env, argument) for env, argument in zip(self.built(), arguments, strict=True)]

    def on_restart(self, hook: Callable[["Group"], Any]) -> None:  # noqa: B027
        """Whenever a worker is replaced, `hook` will get its new environments, before their first reset."""

    def has_lost_episodes(self) -> bool:
        """Whether a worker has been replaced since the last step. The next one reports its episodes as broken."""
        return False

    def notes(self) -> list[Any]:
        """For each built environment, what is known of its unfinished episode that a reset would not rebuild."""
        return [None for _ in self.built()]

    def take_notes(self, notes: Sequence[Any]) -> None:  # noqa: B027
        """Go on from what `notes` gave."""

    def close(self) -> None:
        """Close the environments."""
        for env in self.built():
            env.close()


def add_env_index(error: Exception, index: int) -> None:
    """Have the traceback of an environment's own exception say which environment it was."""
    error.add_note(f"It was raised by environment {index}.")
