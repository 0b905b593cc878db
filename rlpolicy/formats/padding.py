"""Tables with a row for each of an episode's T + 1 observations, in which one action and one reward are padding."""

from collections import Counter

import numpy as np

from rlpolicy.errors import DataError
from rlpolicy.formats.blocks import ROW_BITS
from rlpolicy.formats.episodes import map_tree, nonzero_rows
from rlpolicy.formats.schema import FLAGS, PADDINGS, ColumnMap
from rlpolicy.formats.steps import RowTable

MEANINGS = {
    "none": "every row is a step",
    "last": "an episode's last row holds only its final observation, as in RLDS",
    "first": "a row's action and reward led to its observation, as in DreamerV2",
    "both": "a row's reward led to its observation and its action followed it, as in DreamerV3",
}
MOVES_WITH = {
    "actions": ("actions", "action_logp", "action_prob", "policy_actions", "_is_closing"),
    "rewards": ("rewards", "discount"),
}


class PaddingFinder:
    """Gives the schema's padding, or else judges data with RLDS's and Dreamer's column names by its zeros."""

    def __init__(self, stated: str | None) -> None:
        self._stated = stated
        self._examples: dict[bool, str] = {}  # a file that may be padded, and one that cannot be
        self._rows: Counter[tuple[str, str]] = Counter()  # by column and place, like the next
        self._zeros: Counter[tuple[str, str]] = Counter()

    def add(self, file_name: str, column_map: ColumnMap, table: RowTable) -> bool:
        """Take in some rows. Returns whether their values matter. Rows with next observations are whole steps."""
        names = column_map.keys()
        is_one_episode = "discount" in names and names.isdisjoint((*FLAGS, "eps_id", "t", "_episode_starts"))
        has_sign = bool(self._stated) or "is_first" in names or "is_last" in names or is_one_episode
        may_be_padded = has_sign and "new_obs" not in names
        self._examples.setdefault(may_be_padded, file_name)
        if may_be_padded and "obs" in table.columns:
            self._count_zeros(table)
        return may_be_padded and not self._stated

    def find(self) -> str:
        """The padding of all the data."""
        padding = (self._stated or self._judge()) if True in self._examples else "none"
        if padding != "none" and False in self._examples:
            raise DataError(
                f"In {self._examples[True]}, {MEANINGS[padding]}. But in {self._examples[False]} every row is a step. "
                "Read them separately."
            )
        return padding

    def _count_zeros(self, table: RowTable) -> None:
        columns = table.columns
        begins_file = (columns["_location"] % (1 << ROW_BITS) == 1) & ("is_last" not in columns)
        flags = columns.get("is_first", begins_file), columns.get("is_last", table.ends())
        is_first, is_last = (nonzero_rows(map_tree(np.nan_to_num, flag)) for flag in flags)
        places = {"first": is_first, "last": is_last, "inner": ~is_first & ~is_last}
        is_step = ~columns["_bad"] & ~columns["_is_closing"]
        for name in ("actions", "rewards"):
            is_zero = ~nonzero_rows(columns[name]) if name in columns else is_step
            for place, rows in places.items():
                self._rows[name, place] += int((rows & is_step).sum())
                self._zeros[name, place] += int((rows & is_step & is_zero).sum())

    def _is_zero(self, name: str, place: str) -> bool:
        return 0 < self._rows[name, place] == self._zeros[name, place]

    def _judge(self) -> str:
        """Zeros prove a padding only if no other fits, and if the steps in between have no such zeros."""
        zero_in = {
            padding: {name for name, place in places.items() if self._is_zero(name, place)}
            for padding, places in PADDINGS.items()
        }
        never_zero = {name for name in MOVES_WITH if self._zeros[name, "inner"] == 0 < self._rows[name, "inner"]}
        fitting = [padding for padding, names in zero_in.items() if len(names) == 2]
        if "last" in fitting and "both" in fitting and self._is_zero("rewards", "inner"):
            fitting.remove("both")  # without rewards, these two are the same
        if len(fitting) == 1 and never_zero:
            return fitting[0]
        # Some writers pad one of the two with a value that looks real.
        fitting = fitting or [padding for padding, names in zero_in.items() if names & never_zero]
        if not fitting:
            return "none"
        choices = "; ".join(f'{{"padding": "{name}"}} if {MEANINGS[name]}' for name in (*fitting, "none"))
        raise DataError(
            f"The episodes of {self._examples[True]} all begin or end with zeros, which may be padding. Give the "
            f"schema {choices}."
        )
