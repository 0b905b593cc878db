"""64-bit hashes of whole columns, the same in every process."""

from typing import Any

import numpy as np

from rlpolicy.formats.episodes import Tree, leaves


def mix(values: np.ndarray) -> np.ndarray:
    """Scramble 64-bit numbers, with the constants of SplitMix64."""
    values = values.astype(np.uint64) + np.uint64(0x9E3779B97F4A7C15)
    values = (values ^ (values >> np.uint64(30))) * np.uint64(0xBF58476D1CE4E5B9)
    values = (values ^ (values >> np.uint64(27))) * np.uint64(0x94D049BB133111EB)
    return np.asarray(values ^ (values >> np.uint64(31)))


def text_hashes(texts: Any) -> np.ndarray:
    """A hash of each entry of an Arrow array of text."""
    _, offsets, data = texts.buffers()
    edges = np.frombuffer(offsets, np.int32)[texts.offset : texts.offset + len(texts) + 1].astype(np.int64)
    letters = np.frombuffer(data or b"", np.uint8)[edges[0] : edges[-1]]
    edges -= edges[0]
    positions = np.arange(len(letters)) - np.repeat(edges[:-1], np.diff(edges))
    sums = np.r_[np.uint64(0), np.cumsum(mix(positions * 256 + letters))]
    return np.asarray(sums[edges[1:]] - sums[edges[:-1]])


def among(hashes: np.ndarray, ordered: np.ndarray) -> np.ndarray:
    """Which of `hashes` are in the sorted array `ordered`. For 64-bit numbers, `np.isin` is several times slower."""
    return np.asarray(ordered.take(np.searchsorted(ordered, hashes), mode="clip") == hashes)


def batches(tree: Tree, count: int) -> list[slice]:
    """Slices of `count` rows of `tree` that are small enough to work on in float64."""
    size = max(1, (1 << 18) // max(1, sum(leaf[:1].size for _, leaf in leaves(tree))))
    return [slice(first, first + size) for first in range(0, count, size)]


def row_hashes(tree: Tree, rows: np.ndarray) -> np.ndarray:
    """A hash of the numbers in each of these rows, whatever their type."""
    hashes = np.zeros(len(rows), np.uint64)
    for part in batches(tree, len(rows)):
        for _, leaf in leaves(tree):
            bits = (leaf[rows[part]].reshape(len(rows[part]), -1).astype(np.float64) + 0.0).view(np.uint64)
            hashes[part] = mix(hashes[part] + mix(bits + mix(np.arange(bits.shape[1]))).sum(1, dtype=np.uint64))
    return hashes
