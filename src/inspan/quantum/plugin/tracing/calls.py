"""What a recorded call may do, judged by its name, which torch and NumPy mostly share."""

from typing import Any

import numpy as np
import torch
from autograd.tracer import getval, isbox

from inspan.quantum.plugin.tracing.graph import Node, leaves_of


def names_in(text: str) -> frozenset[str]:
    return frozenset(text.split())


# These give what a trace is keyed on, or nothing that a result could depend on.
METADATA = names_in(
    "shape size dim ndim ndimension numel nelement len dtype device layout stride element_size "
    "itemsize nbytes storage_offset data_ptr get_device is_contiguous is_complex "
    "is_floating_point is_cuda is_cpu is_meta is_mps is_xpu is_sparse is_nested is_quantized "
    "is_conj is_neg is_inference is_leaf requires_grad retains_grad grad_fn version hash names "
    "type iscomplexobj isrealobj result_type isscalar"
)
# Each entry of their result is an entry of their first argument, whatever the values are.
REARRANGEMENTS = names_in(
    "getitem unbind select narrow split chunk reshape view ravel flatten unflatten squeeze "
    "unsqueeze expand_dims T mT t transpose swapaxes moveaxis movedim permute flip roll tile "
    "expand broadcast_to atleast_1d stack hstack vstack cat concat concatenate concatenate_args"
)
# These keep the values of their first argument, if its type is real and gets no narrower.
CONVERSIONS = names_in(
    "to type type_as astype double float contiguous clone copy as_tensor asarray real"
)
ARITHMETIC = names_in(
    "neg negative add radd sub subtract rsub mul multiply rmul div divide truediv true_divide"
)
_FACTORIES = names_in("tensor zeros ones eye full arange linspace")
_EXITS = names_in("detach cpu numpy plain_array")
_PURE = REARRANGEMENTS | CONVERSIONS | ARITHMETIC | _FACTORIES | _EXITS
_VIEWS = (REARRANGEMENTS | CONVERSIONS | _EXITS | names_in("data diagonal")) - {"clone", "copy"}
_IN_PLACE_OPERATORS = names_in(
    "setitem set iadd isub imul itruediv idiv ifloordiv imod ipow imatmul iand ior ixor ilshift "
    "irshift"
)
# The length of their result depends on the values of floats.
_SIZED_BY_VALUES = ("unique", "arange", "range", "trim", "setdiff", "setxor", "union", "intersect")


def is_pure(node: Node) -> bool:
    """Whether equal inputs are sure to give equal results, unlike with `rand` or `dropout`."""
    return node.name in _PURE


def writes_in_place(node: Node) -> bool:
    name = getattr(node.function, "__name__", "")
    return (
        (name.endswith("_") and not name.endswith("__"))
        or node.name in _IN_PLACE_OPERATORS
        or node.kwargs.get("out") is not None
        or bool(node.kwargs.get("inplace"))
    )


def may_give_a_view(node: Node) -> bool:
    return node.name in _VIEWS or writes_in_place(node)


def may_vary_in_shape(node: Node, result: Any) -> bool:
    """Masks, counts and lists of indices are what make a shape depend on values."""
    inputs = node.inputs
    if not inputs or (is_pure(node) and node.name not in _FACTORIES and _reads_only_data(node)):
        return False
    values = [*(variable.sample for variable in inputs), *leaves_of(getval(result))]
    return node.name.lstrip("_").startswith(_SIZED_BY_VALUES) or any(map(is_discrete, values))


def _reads_only_data(node: Node) -> bool:
    return node.name in ARITHMETIC or not Node(node.function, node.args[1:], node.kwargs).inputs


def needs_gradient(value: Any) -> bool:
    return bool(isbox(value) or getattr(value, "requires_grad", False))


def is_discrete(value: Any) -> bool:
    if isinstance(value, torch.Tensor):
        return not (value.is_floating_point() or value.is_complex())
    return np.asarray(getval(value)).dtype.kind in "biu"


def shape_of(value: Any) -> tuple[int, ...]:
    return tuple(value.shape) if isinstance(value, torch.Tensor) else np.shape(getval(value))
