"""Every operation, dtype and view, against NumPy. Memory outside a view must stay as it is."""

import itertools
import os
import warnings

import numpy as np
import torch

import inspan.distributed as dist
from tests.stress.sizes import STRESSES_GPUS

NAMES = """bool uint8 int8 int16 uint16 int32 uint32 int64 uint64 float8_e4m3fn float8_e5m2
float8_e4m3fnuz float16 bfloat16 float32 float64 complex32 complex64 complex128"""
DTYPES = [getattr(torch, name) for name in NAMES.split()]
SHAPES = {"scalar": (), "empty": (0, 2), "single": (1,)}  # the others are 3 × 2
VIEWS = ["plain", "offset", "strided", "transposed", "part", "conj", "neg", *SHAPES]
VIEWS += ["conj strided", "neg part"]
FOLDS = {
    "SUM": np.sum,
    "AVG": np.mean,
    "PRODUCT": np.prod,
    "MIN": np.min,
    "MAX": np.max,
    "BAND": np.bitwise_and.reduce,
    "BOR": np.bitwise_or.reduce,
    "BXOR": np.bitwise_xor.reduce,
}
FILLER = 0x31
# NCCL ranks that share a GPU spin through each other's time slices, so each call takes tens of
# milliseconds. They take every dtype and view, but all pairs only with INSPAN_STRESS=1.
_STRIDE = 4


class Case:
    def __init__(self, world, dtype, view):
        self.rank, self.size, self.device = world.rank, world.size, world.device
        self.dtype, self.view, self.shape = dtype, view, SHAPES.get(view, (3, 2))
        self.is_exact = not (dtype.is_floating_point or dtype.is_complex)
        self.made, self.backend = [], world.backend
        # [rank, part, ...], the same on all ranks. Every dtype holds these, and their products.
        generator = np.random.default_rng(DTYPES.index(dtype))
        low, high = (-3 if dtype.is_signed else 0), (2 if dtype == torch.bool else 4)
        real, imaginary = generator.integers(low, high, (2, self.size, self.size, *self.shape))
        self.values = real + 1j * imaginary if dtype.is_complex else real

    def ops(self):
        """All of them where a view changes values. Views that only change places take turns."""
        if self.is_exact:
            names = [name for name in FOLDS if name != "AVG"]
        else:
            names = ["SUM", "AVG", "PRODUCT", *["MIN", "MAX"] * (not self.dtype.is_complex)]
        if self.view in ("plain", "conj", "neg"):
            return names
        return [names[(VIEWS.index(self.view) + DTYPES.index(self.dtype)) % len(names)]]

    def tensor(self, values):
        """A view with these values, in the midst of other memory."""
        values = np.asarray(values)
        raw = torch.full((32 * values.size + 64,), FILLER, dtype=torch.uint8, device=self.device)
        raw = raw.repeat(2)
        self._view(raw, values.shape, stored=True).copy_(self._rounded(self._stored(values)))
        self.made.append((raw, values.shape))
        return self._view(raw, values.shape, stored=False)

    def blank(self, *parts):
        return self.tensor(np.ones((*parts, *self.shape), int))

    def holds(self, tensor, values, op=None):
        found = tensor.resolve_conj().resolve_neg()
        wide = torch.complex128 if self.dtype.is_complex else torch.float64
        found, expected = (
            t.cpu().to(wide).numpy(force=True) for t in (found, self._rounded(values))
        )
        tolerance = 2 * torch.finfo(self.dtype).eps if op == "AVG" else 0
        np.testing.assert_allclose(found, expected, tolerance, strict=True)

    def assert_nothing_else_changed(self):
        for raw, shape in self.made:
            filler = torch.full_like(raw, FILLER)
            self._view(raw, shape, stored=True).copy_(self._view(filler, shape, stored=True))
            if self.dtype == torch.bool:  # a copy has made the filler 1
                raw = torch.where(raw == 1, FILLER, raw)
            assert torch.equal(raw, filler)

    def _rounded(self, values):
        return torch.as_tensor(np.asarray(values)).to(self.dtype)

    def _stored(self, values):
        return np.conj(values) if "conj" in self.view else -values if "neg" in self.view else values

    def _view(self, raw, shape, stored):
        memory, count, layout = raw.view(self.dtype), int(np.prod(shape)), self.view.split()[-1]
        if layout in ("strided", "single"):
            view = memory[1 : 1 + 3 * count : 3].view(shape)
        elif layout == "transposed":
            view = memory[:count].view(shape[::-1]).permute(*reversed(range(len(shape))))
        elif layout == "part":  # as of `.imag`
            view = memory[: 2 * count].view(*shape, 2)[..., 1]
        else:
            view = memory[0 if layout == "plain" else 1 :][:count].view(shape)
        if "conj" in self.view and not stored:
            return view.conj()
        return torch._neg_view(view) if "neg" in self.view and not stored else view


def over_the_matrix(operation):
    def check(world):
        warnings.filterwarnings("ignore", "ComplexHalf")
        is_whole = STRESSES_GPUS or "NCCL_HOSTID" not in os.environ
        for turn, (dtype, view) in enumerate(itertools.product(DTYPES, VIEWS)):
            can_negate = dtype.is_signed and not (dtype.is_floating_point and dtype.itemsize == 1)
            if ("conj" in view and not dtype.is_complex) or ("neg" in view and not can_negate):
                continue
            if not is_whole and (DTYPES.index(dtype) - VIEWS.index(view)) % _STRIDE:
                continue

            def call(function, *arguments, in_background=turn % 3 == 0, **options):
                if work := function(*arguments, **options, async_op=in_background):
                    work.wait()

            try:
                operation(case := Case(world, dtype, view), call, turn % world.size)
                case.assert_nothing_else_changed()
            except BaseException as error:
                error.add_note(f"With {dtype} and the view {view!r}.")
                raise

    return check


@over_the_matrix
def check_all_reduce(c, call, root):
    for op in c.ops():
        call(dist.all_reduce, tensor := c.tensor(c.values[c.rank, 0]), getattr(dist.ReduceOp, op))
        c.holds(tensor, FOLDS[op](c.values[:, 0], 0), op)


@over_the_matrix
def check_reduce(c, call, root):
    for op in c.ops():
        call(dist.reduce, tensor := c.tensor(c.values[c.rank, 0]), root, getattr(dist.ReduceOp, op))
        c.holds(tensor, FOLDS[op](c.values[:, 0], 0) if c.rank == root else c.values[c.rank, 0], op)


@over_the_matrix
def check_reduce_scatter(c, call, root):
    mine = c.values[c.rank]
    forms = (
        (dist.reduce_scatter, [*map(c.tensor, mine)]),
        (dist.reduce_scatter_tensor, c.tensor(mine)),
    )
    for op, (function, inputs) in itertools.product(c.ops(), forms):
        call(function, output := c.blank(), inputs, getattr(dist.ReduceOp, op))
        c.holds(output, FOLDS[op](c.values[:, c.rank], 0), op)
    c.holds(forms[1][1], mine)


@over_the_matrix
def check_broadcast(c, call, root):
    call(dist.broadcast, tensor := c.tensor(c.values[c.rank, 0]), root)
    c.holds(tensor, c.values[root, 0])


@over_the_matrix
def check_all_gather(c, call, root):
    input, outputs = c.tensor(c.values[c.rank, 0]), [c.blank() for _ in range(c.size)]
    call(dist.all_gather, outputs, input)
    call(dist.all_gather_into_tensor, whole := c.blank(c.size), input)
    for output, values in zip([*outputs, whole], [*c.values[:, 0], c.values[:, 0]], strict=True):
        c.holds(output, values)


@over_the_matrix
def check_gather_and_scatter(c, call, root):
    outputs = [c.blank() for _ in range(c.size)] if c.rank == root else None
    call(dist.gather, c.tensor(c.values[c.rank, 0]), outputs, root)
    for rank, output in enumerate(outputs or ()):
        c.holds(output, c.values[rank, 0])
    inputs = [*map(c.tensor, c.values[root])] if c.rank == root else None
    call(dist.scatter, output := c.blank(), inputs, root)
    c.holds(output, c.values[root, c.rank])


@over_the_matrix
def check_all_to_all(c, call, root):
    outputs, expected = [c.blank() for _ in range(c.size)], c.values[:, c.rank]
    call(dist.all_to_all, outputs, [*map(c.tensor, c.values[c.rank])])
    call(dist.all_to_all_single, whole := c.blank(c.size), c.tensor(c.values[c.rank]))
    for output, values in zip([*outputs, whole], [*expected, expected], strict=True):
        c.holds(output, values)


@over_the_matrix
def check_messages(c, call, root):
    after, before = (c.rank + 1) % c.size, (c.rank - 1) % c.size
    sent, received = c.tensor(c.values[c.rank, 0]), c.blank()
    batch = [dist.P2POp(dist.isend, sent, after), dist.P2POp(dist.irecv, received, before)]
    for work in dist.batch_isend_irecv(batch):
        work.wait()
    c.holds(received, c.values[before, 0])
    if c.size > 1 and c.rank == root:
        dist.send(c.tensor(c.values[root, 1]), after, tag=5)
    elif c.size > 1 and before == root:
        source = root if c.backend == "nccl" else None  # NCCL cannot receive from any rank
        assert dist.recv(received, source, tag=5) == root
        c.holds(received, c.values[root, 1])
