"""The encrypted arrays in nested tuples, lists and dicts, whose subclasses are kept."""

import copy
from collections.abc import Callable
from typing import Any

from inspan.fhe.arrays.base import EncryptedArray


def leaves(tree: object) -> list[Any]:
    if not isinstance(tree, tuple | list | dict):
        return [tree]
    branches = tree.values() if isinstance(tree, dict) else tree
    return [leaf for branch in branches for leaf in leaves(branch)]


def arrays_in(tree: object) -> list[EncryptedArray]:
    return [leaf for leaf in leaves(tree) if isinstance(leaf, EncryptedArray)]


def replaced(tree: Any, replace: Callable[[EncryptedArray], EncryptedArray]) -> Any:
    if isinstance(tree, EncryptedArray):
        return replace(tree)
    if isinstance(tree, dict):
        twin = copy.copy(tree)
        twin.update((key, replaced(branch, replace)) for key, branch in tree.items())
        return twin
    if isinstance(tree, tuple | list):
        rebuild = getattr(tree, "_make", type(tree))  # a named tuple takes its fields one by one
        return rebuild([replaced(branch, replace) for branch in tree])
    return tree
