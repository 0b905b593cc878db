"""Values and exceptions as the bytes that pass between a run and its own workers."""

import copyreg
import io
import pickle
import pkgutil
import traceback
from contextlib import suppress
from typing import Any

import cloudpickle  # type: ignore[import-untyped]
import numpy as np

from rlpolicy.errors import ConfigError


def _reduce_array(array: np.ndarray) -> Any:
    if array.dtype.kind in "biuf" and array.flags.c_contiguous and array.size:
        return np.ndarray, (array.shape, array.dtype.str, pickle.PickleBuffer(array))  # type: ignore[arg-type]
    return array.__reduce_ex__(pickle.HIGHEST_PROTOCOL)


def _reduce_number(number: np.generic) -> Any:
    return type(number), (number.item(),)


# numpy's own way pickles the dtype each time, which takes longer than all the rest of a step's result.
_NUMPY = {np.ndarray: _reduce_array, **dict.fromkeys((np.bool_, np.int64, np.float32, np.float64), _reduce_number)}


class _QuickPickler(pickle.Pickler):
    dispatch_table = copyreg.dispatch_table | _NUMPY  # type: ignore[assignment]


class _HomewardPickler(cloudpickle.Pickler):
    """The classes of the user's script came to the worker by value. They go back by name, to be the originals."""

    def reducer_override(self, obj: Any) -> Any:
        if isinstance(obj, type) and obj.__module__ == "__main__" and "<" not in obj.__qualname__:
            return pkgutil.resolve_name, (f"__main__:{obj.__qualname__}",)
        return super().reducer_override(obj)


def _dumps(pickler: type[pickle.Pickler], value: Any) -> bytes:
    stream = io.BytesIO()
    pickler(stream, pickle.HIGHEST_PROTOCOL).dump(value)
    return stream.getvalue()


def pickled_order(order: Any, is_data: bool = False) -> bytes:
    """What the run sends. Lambdas, closures and the classes of a script go by value, which mere data need not."""
    if is_data:
        with suppress(Exception):
            if b"__main__" not in (data := _dumps(_QuickPickler, order)):
                return data
    try:
        return cloudpickle.dumps(order)
    except Exception as error:
        raise ConfigError(
            f"Something cannot be sent to a worker, because pickle refuses it: {error}. Have the environment make "
            "it for itself, or use vectorization 'sync'."
        ) from error


def pickled(value: Any) -> bytes:
    """What a worker sends."""
    try:
        return _dumps(_QuickPickler, value)
    except Exception:
        return _dumps(_HomewardPickler, value)


def sendable(value: Any) -> Any:
    """`value`, with its `repr` in the place of each part that cannot be pickled, such as a simulator in an `info`."""
    try:
        pickled(value)
    except Exception:
        if isinstance(value, dict):
            return {key: sendable(part) for key, part in value.items()}
        return type(value)(map(sendable, value)) if type(value) in (list, tuple) else repr(value)
    return value


class WorkerTraceback(Exception):
    """The cause of an exception that was raised in a worker. Its text is the traceback there."""


class Raised:
    """An exception on its way from a worker, to be raised where the call would have been made in-process."""

    def __init__(self, error: Exception) -> None:
        self._traceback = "".join(traceback.format_exception(error))
        self._summary, self._pickle = f"{type(error).__name__}: {error}", pickled(sendable(error))

    def error(self) -> Exception:
        """The exception itself, or a `RuntimeError` if it does not survive pickling."""
        try:
            error = pickle.loads(self._pickle)
        except Exception:
            error = None
        error = error if isinstance(error, Exception) else RuntimeError(self._summary)
        error.__cause__ = WorkerTraceback(f"in a worker process\n{self._traceback}")
        return error


def opened(value: Any) -> Any:
    """What a worker's call returned. What it raised is raised."""
    if type(value) is Raised:
        raise value.error()
    return value
