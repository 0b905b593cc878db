"""PyArrow, which is optional. It is imported at first use, so that a program without it gets a message only then."""

import importlib
from typing import Any

from rlpolicy.errors import DataError


class _Lazy:
    def __init__(self, module: str) -> None:
        self._module = module

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_"):
            raise AttributeError(name)
        try:
            value = getattr(importlib.import_module(self._module), name)
        except ModuleNotFoundError:
            raise DataError("Recorded data needs pyarrow: pip install 'rlpolicy[offline]'") from None
        setattr(self, name, value)
        return value


pa: Any = _Lazy("pyarrow")
pc: Any = _Lazy("pyarrow.compute")
pq: Any = _Lazy("pyarrow.parquet")
pa_csv: Any = _Lazy("pyarrow.csv")
pa_json: Any = _Lazy("pyarrow.json")
