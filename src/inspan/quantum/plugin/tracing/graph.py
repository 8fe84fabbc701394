"""A graph of calls to torch and NumPy, and its replay on new values.

A replay makes the same calls on the caller's own values, so their framework differentiates it.
"""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from enum import IntEnum
from functools import partial
from operator import attrgetter
from typing import Any, NamedTuple


class Origin(IntEnum):
    """What a value depends on. A call's result has the highest origin among its inputs."""

    CONSTANT = 0
    OUTSIDE = 1  # a closed-over tensor, or a call that may give another result each time
    ARGUMENT = 2
    SIMULATION = 3


class Node(NamedTuple):
    """A call. Its arguments are nested containers, with variables among their leaves."""

    function: Callable[..., Any]
    args: tuple[Any, ...]
    kwargs: Mapping[str, Any]

    @property
    def name(self) -> str:
        """The same for a function, a method and an operator: "mul" for `__mul__` too."""
        descriptor = getattr(self.function, "__self__", None)
        name = getattr(self.function, "__name__", "")
        return str(getattr(descriptor, "__name__", "") if name == "__get__" else name).strip("_")

    @property
    def inputs(self) -> list["Variable"]:
        return variables_in((self.args, self.kwargs))


@dataclass(eq=False, slots=True)
class Variable:
    number: int  # in the order of the calls
    sample: Any  # its value in the traced call
    origin: Origin
    node: Node | None = None  # None for an argument or a closed-over tensor


def mapped(function: Callable[[Any], Any], tree: Any) -> Any:
    """Applies `function` to the leaves of nested tuples, lists, dictionaries and slices."""
    if (parts := parts_of(tree)) is None:
        return function(tree)
    build, children = parts
    return build(*(mapped(function, child) for child in children))


def leaves_of(tree: Any) -> Iterator[Any]:
    if (parts := parts_of(tree)) is None:
        yield tree
    else:
        for child in parts[1]:
            yield from leaves_of(child)


def variables_in(tree: Any) -> list[Variable]:
    return [leaf for leaf in leaves_of(tree) if type(leaf) is Variable]


def parts_of(tree: Any) -> tuple[Callable[..., Any], Sequence[Any]] | None:
    """A container's children, and a function that builds one like it from others."""
    kind = type(tree)
    if kind is tuple or kind is list:
        return partial(_from_iterable, kind), tree
    if kind is dict:
        return partial(_dictionary, tuple(tree)), list(tree.values())
    if kind is slice:
        return slice, (tree.start, tree.stop, tree.step)
    if isinstance(tree, tuple) and hasattr(kind, "_fields"):
        return kind, tree
    if isinstance(tree, tuple) and hasattr(kind, "n_fields"):  # one of torch.return_types
        return partial(_from_iterable, kind), tree
    return None


def _from_iterable(kind: type, *children: Any) -> Any:
    return kind(children)


def _dictionary(keys: Sequence[Any], *values: Any) -> dict[Any, Any]:
    return dict(zip(keys, values, strict=True))


def _with_keywords(function: Callable[..., Any], names: Sequence[str], *values: Any) -> Any:
    split = len(values) - len(names)
    return function(*values[:split], **_dictionary(names, *values[split:]))


class Graph:
    """The calls that `output` and `effects` need, as instructions on a list of registers."""

    def __init__(
        self, arguments: Sequence[Variable], output: Any, effects: Sequence[Variable]
    ) -> None:
        self._registers: list[Any] = [None] * len(arguments)
        self._places = {variable: place for place, variable in enumerate(arguments)}
        self._instructions: list[tuple[Callable[..., Any], list[int], int]] = []
        for variable in _ancestors([*effects, *variables_in(output)]):
            if variable.node is not None:
                self._places[variable] = self._add_call(variable.node)
            elif variable not in self._places:  # A closed-over tensor is read anew in each replay.
                self._places[variable] = self._add_register(variable.sample)
        self._output = self._add_tree(output, is_fresh=True)
        self._places.clear()  # The samples may hold a whole backward graph.

    def __call__(self, arguments: Sequence[Any]) -> Any:
        registers = self._registers.copy()
        registers[: len(arguments)] = arguments
        for function, inputs, target in self._instructions:
            registers[target] = function(*[registers[place] for place in inputs])
        return registers[self._output]

    def _add_register(self, value: Any) -> int:
        self._registers.append(value)
        return len(self._registers) - 1

    def _add_call(self, node: Node, is_fresh: bool = False) -> int:
        function, args, kwargs = node
        if kwargs:
            function = partial(_with_keywords, function, tuple(kwargs))
        inputs = [self._add_tree(each, is_fresh) for each in (*args, *kwargs.values())]
        self._instructions.append((function, inputs, self._add_register(None)))
        return len(self._registers) - 1

    def _add_tree(self, tree: Any, is_fresh: bool) -> int:
        """`is_fresh` is whether each replay builds its own containers, which callers may change."""
        if type(tree) is Variable:
            return self._places[tree]
        if (parts := parts_of(tree)) is None or not (is_fresh or variables_in(tree)):
            return self._add_register(tree)
        return self._add_call(Node(parts[0], tuple(parts[1]), {}), is_fresh)


def _ancestors(roots: Sequence[Variable]) -> list[Variable]:
    found, waiting = set(roots), list(roots)
    while waiting:
        if (node := waiting.pop().node) is not None:
            waiting += (new := set(node.inputs) - found)
            found |= new
    return sorted(found, key=attrgetter("number"))
