"""Recognises an RMS norm by what it computes, as `elementwise.py` does an activation."""

import ast
import math
from collections.abc import Callable
from contextlib import suppress
from itertools import product
from typing import Any

import torch
from torch import Tensor, nn

from inspan.linear.backends import HALF_DTYPES
from inspan.linear.fusing.interpreter import Interpreter, OpaqueError, Owned, Scope
from inspan.linear.fusing.samples import agree, is_like, outside_users_modes, rows
from inspan.linear.fusing.verdicts import Guard, Norm, recognise, remember

_DTYPES = *HALF_DTYPES, torch.float32
_TINY = 2.0**-60  # Its square is nothing beside an epsilon, and is still a normal float32.
_ARITHMETIC = "add", "mul", "div", "pow", "square", "sqrt", "rsqrt", "mean"
_CASTS = "float", "to", "type_as"


def learn_norm(module: nn.Module, forward: Any) -> bool:
    """Whether the module is a norm. It must be the same one in training and in evaluation."""
    if module._modules:
        return False
    if type(recognise(forward, module)) is not Norm:
        # Every module comes here, and its code may fail in any way on a sample for its tensor.
        with outside_users_modes(), suppress(Exception):
            trials = _Trials(module, forward)
            norm = trials.measure()
            trials.check(norm)
            remember(forward, trials.guards(), norm)
    return type(recognise(forward, module)) is Norm


class _Trials:
    """Calls of one module on samples. They raise `OpaqueError` if it is no norm."""

    def __init__(self, module: nn.Module, forward: Any) -> None:
        self._module, self._forward = module, forward
        self._interpreters: list[_NormInterpreter] = []

    def measure(self) -> Norm:
        """The only norm that it could be. With a weight of 0, one that adds nothing gives 0."""
        x, dtype = torch.full((1, 3), _TINY, dtype=torch.float64), _DTYPES[0]
        adds_one = bool(self._call(x, torch.zeros_like(x[0]), dtype).any())
        y = self._call(x, torch.full_like(x[0], 1 - adds_one), dtype)
        epsilon = (_TINY / y[0, 0].item()) ** 2 - _TINY**2
        if not (math.isfinite(epsilon) and epsilon > _TINY**2):
            raise OpaqueError
        name = self._interpreters[-1].weight_name
        return Norm(name, adds_one and name is not None, epsilon)

    def check(self, norm: Norm) -> None:
        x, weight = rows()
        scale = weight + norm.adds_one if norm.weight else 1
        expected = x * (x.square().mean(-1, keepdim=True) + norm.epsilon).rsqrt() * scale
        for dtype, training in product(_DTYPES, (True, False)):
            self._call(x.to(dtype), weight.to(dtype), dtype, training)  # for the result's dtype
            if not agree(self._call(x, weight, dtype, training), expected, expected):
                raise OpaqueError
        if any(each.weight_name != norm.weight for each in self._interpreters):
            raise OpaqueError

    def guards(self) -> tuple[Guard, ...]:
        guards = {key: guard for each in self._interpreters for key, guard in each.guards.items()}
        return tuple(guard for guard in guards.values() if guard.path != ("training",))

    def _call(
        self, x: Tensor, weight: Tensor, dtype: torch.dtype, training: bool = False
    ) -> Tensor:
        x, weight = x.clone(), weight.clone()
        interpreter = _NormInterpreter(self._module, training, x, weight, dtype)
        self._interpreters.append(interpreter)
        y: Tensor = interpreter.start(self._forward, self._module, False, x)
        if not is_like(y, x) or x._version or weight._version:
            raise OpaqueError
        return y


class _NormInterpreter(Interpreter):
    """Allows arithmetic, a mean over the last axis, and one vector of the module's as the weight.

    It allows no function that could bend beyond the samples, as a wider row's values reach further.
    Samples in float64 stand for tensors of `dtype`.
    """

    _METHODS = frozenset({*_ARITHMETIC, *_CASTS})
    _PRIMITIVES = frozenset(getattr(torch, name) for name in _ARITHMETIC)

    def __init__(
        self, module: nn.Module, training: bool, x: Tensor, weight: Tensor, dtype: torch.dtype
    ) -> None:
        super().__init__(training)
        self.weight_name: str | None = None
        self._module, self._x, self._weight, self._dtype = module, x, weight, dtype

    def _apply_custom(self, kind: Any, given: list[Any], named: dict[str, Any]) -> Any:
        raise OpaqueError  # Its backward pass would be tried on one row only.

    def _evaluate(self, node: ast.expr, scope: Scope) -> Any:
        match node:
            case ast.Compare(
                ast.Attribute() as value, [ast.Is() | ast.IsNot() as kind], [ast.Constant(None)]
            ) if self._evaluate(value, scope) is self._weight:
                return isinstance(kind, ast.IsNot)
            case ast.Compare(
                ast.Attribute(value, "dtype"), [ast.In()], [ast.List(items) | ast.Tuple(items)]
            ):
                tensor, dtypes = (
                    self._evaluate(value, scope),
                    [self._evaluate(i, scope) for i in items],
                )
                is_given = tensor is self._x or tensor is self._weight
                if is_given and all(isinstance(each, torch.dtype) for each in dtypes):
                    return self._dtype in dtypes
        return super()._evaluate(node, scope)

    def _attribute(self, value: Any, name: str) -> Any:
        found = super()._attribute(value, name)
        if isinstance(found, Owned) and isinstance(found.value, Tensor):
            is_own = value.value is self._module and self.weight_name in (None, name)
            if not is_own or found.value.dim() != 1:
                raise OpaqueError
            self._guard((name, "ndim"), 1)  # Another instance may have no weight.
            self.weight_name = name
            return self._weight
        return found

    def _compute(self, function: Callable[..., Any], given: list[Any], named: Any) -> Any:
        owner = getattr(function, "__self__", None)
        operands = [owner, *given] if isinstance(owner, Tensor) else given
        if function.__name__ == "mean":
            options = dict(zip(("dim", "keepdim"), operands[1:], strict=False)) | named
            if options != {"dim": -1, "keepdim": True}:
                raise OpaqueError
        # In 16 bits a square overflows where the kernel's does not, and autocast widens a power.
        values = *operands, *named.values()
        is_narrow = any(isinstance(each, Tensor) and each.dtype in HALF_DTYPES for each in values)
        if is_narrow and function.__name__ not in ("add", "mul", *_CASTS):
            raise OpaqueError
        if any(each is torch.float64 for each in values):  # The kernel has less range.
            raise OpaqueError
        return super()._compute(function, given, named)
