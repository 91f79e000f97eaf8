"""Sums over blocks that come out the same however the blocks are shared among workers."""

from collections.abc import Iterable
from typing import Any

#: The sum over blocks `first` to `first + size - 1`, where `size` is a power of two that divides `first`.
Subtree = tuple[int, int, Any]


def add(left: Any, right: Any) -> Any:
    """Add numbers and arrays, join lists, and do so field by field in tuples. None adds nothing."""
    if left is None or right is None:
        return right if left is None else left
    if isinstance(left, tuple):
        return tuple.__new__(type(left), map(add, left, right, strict=True))
    return left + right


def merge_subtrees(subtrees: Iterable[Subtree]) -> list[Subtree]:
    """Join siblings in one fixed binary tree of block numbers. They must come in block order."""
    merged: list[Subtree] = []
    for first, size, value in subtrees:
        while merged and merged[-1][:2] == (first - size, size) and first % (2 * size) == size:
            first, size, value = first - size, 2 * size, add(merged.pop()[2], value)
        merged.append((first, size, value))
    return merged


def tree_total(subtrees: Iterable[Subtree]) -> Any:
    total = None
    for _, _, value in reversed(merge_subtrees(subtrees)):
        total = add(value, total)
    return total
