from contextlib import suppress

import numpy as np
import pytest
import torch

import inspan
from inspan.core import transfer

DTYPES = [
    *(torch.bool, torch.int8, torch.int16, torch.int32, torch.int64),
    *(torch.uint8, torch.uint16, torch.uint32, torch.uint64),
    *(torch.float8_e4m3fn, torch.float8_e5m2, torch.float16, torch.bfloat16),
    *(torch.float32, torch.float64, torch.complex32, torch.complex64, torch.complex128),
]
REDUCTIONS = {"sum": np.sum, "prod": np.prod, "min": np.min, "max": np.max, "avg": np.mean}

pytestmark = pytest.mark.filterwarnings("ignore:ComplexHalf")


def numbers(size, shape, dtype):
    """Small enough that their sums and products are exact in every dtype."""
    values = np.random.default_rng(0).integers(
        2 if dtype == torch.bool else 3, size=(2, size, *shape)
    )
    return values[0] + 1j * values[1] if dtype.is_complex else values[0]


def on(group, values, dtype):
    return torch.tensor(values).to(dtype).to(group.device)


def host(tensor):
    return (
        tensor.cpu()
        .to(torch.complex128 if tensor.is_complex() else torch.float64)
        .numpy(force=True)
    )


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
def test_reductions(devices, dtype):
    size = len(devices)
    values = numbers(size, (size, 5), dtype)
    ops = ["sum", "prod"] + ([] if dtype.is_complex else ["min", "max"])
    ops += ["avg"] if dtype.is_complex or dtype.is_floating_point else []

    def reduce(group, op):
        tensor, part = on(group, values[group.rank], dtype), on(group, np.zeros(5), dtype)
        group.reduce_scatter(part, tensor, op)
        group.all_reduce(tensor, op)
        return host(tensor), host(part)

    pool = inspan.Pool(devices)
    for op in ops:
        expected = host(torch.tensor(REDUCTIONS[op](values, axis=0)).to(dtype))
        for rank, (whole, part) in enumerate(pool.run(lambda group, op=op: reduce(group, op))):
            np.testing.assert_allclose(whole, expected, rtol=2e-7 * (op == "avg"))
            np.testing.assert_array_equal(part, whole[rank])


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
def test_moves(devices, dtype):
    size = len(devices)
    values = numbers(size, (size, 4), dtype)

    def move(group):
        own = on(group, values[group.rank], dtype)
        gathered, swapped = on(group, 0 * values, dtype), torch.empty_like(own)
        group.all_gather(gathered, own)
        group.all_to_all(swapped, own)
        group.broadcast(own, size - 1)
        return host(gathered), host(swapped), host(own)

    for rank, (gathered, swapped, copied) in enumerate(inspan.Pool(devices).run(move)):
        np.testing.assert_array_equal(gathered, values)
        np.testing.assert_array_equal(swapped, values[:, rank])
        np.testing.assert_array_equal(copied, values[-1])


# These work on a tensor and on a NumPy array alike.
VIEWS = {
    "real": lambda z: z.real,
    "strided": lambda z: z[::2, 1:],
    "transposed": lambda z: z.T,
    "scalar": lambda z: z[2, 3, ...],
    "empty": lambda z: z[:0],
}


@pytest.mark.parametrize("conjugated", [False, True])
@pytest.mark.parametrize("name", VIEWS)
def test_a_view_is_reduced_in_place_and_nothing_else_changes(devices, name, conjugated):
    view, size = VIEWS[name], len(devices)
    values = numbers(size, (6, 4), torch.complex128)

    def reduce(group):
        z = on(group, values[group.rank], torch.complex128)
        group.all_reduce(view(z.conj() if conjugated and group.rank == 0 else z))
        return host(z)

    seen = values.copy()
    seen[0] = seen[0].conj() if conjugated else seen[0]
    total = sum(view(each) for each in seen)
    for rank, result in enumerate(inspan.Pool(devices).run(reduce)):
        expected = seen[rank].copy()
        view(expected)[...] = total
        np.testing.assert_array_equal(
            result, expected.conj() if conjugated and rank == 0 else expected
        )


def test_input_and_output_may_share_memory(devices):
    size = len(devices)
    values = numbers(size, (size, 1000), torch.int64)

    def swap(group):
        tensor = on(group, values[group.rank], torch.int64)
        group.all_to_all(tensor, tensor)
        swapped = host(tensor)
        group.all_gather(tensor, tensor[0])
        return swapped, host(tensor)

    for rank, (swapped, gathered) in enumerate(inspan.Pool(devices).run(swap)):
        np.testing.assert_array_equal(swapped, values[:, rank])
        np.testing.assert_array_equal(gathered, values[0])


@pytest.mark.parametrize("in_place", [{0, 1, 2}, {0}], ids=["all", "one"])
def test_an_all_to_all_in_place_goes_through_a_small_buffer(devices, in_place, monkeypatch):
    size = len(devices)
    values = np.random.default_rng(0).random((size, size, 1001))
    monkeypatch.setattr(transfer, "MIN_EXCHANGE_BYTES", 256)

    def swap(group):
        sent = on(group, values[group.rank], torch.float64)
        group.all_to_all(received := sent if group.rank in in_place else sent.clone(), sent)
        return host(received)

    np.testing.assert_array_equal(inspan.Pool(devices).run(swap), values.swapaxes(0, 1))


def test_large_unsigned_integers_keep_their_order():
    def extremes(group):
        tensors = [torch.tensor([[1, 2**63 + 5][group.rank]], dtype=torch.uint64) for _ in range(3)]
        for tensor, op in zip(tensors, ("min", "max", "sum"), strict=True):
            group.all_reduce(tensor, op)
        return [tensor.item() for tensor in tensors]

    assert inspan.Pool(["cpu", "cpu"]).run(extremes) == [[1, 2**63 + 5, 2**63 + 6]] * 2


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda g: g.all_reduce(torch.ones(2 + g.rank)), r"(?s)rank 0: .*\[2\].*rank 1: .*\[3\]"),
        (lambda g: g.all_reduce(torch.ones(2), ["sum", "max"][g.rank]), "(?s)'sum'.*'max'"),
        (lambda g: g.broadcast(torch.ones(2), g.rank), "(?s)src=0.*src=1"),
        (lambda g: g.rank and g.all_reduce(torch.ones(2)), "rank 0 returned without"),
        (lambda g: g.broadcast(torch.ones(2), 2), "from 0 to 1, but got 2"),
        (lambda g: g.all_reduce(torch.ones(2), "mean"), "one of sum.*'mean'"),
        (lambda g: g.all_reduce(1j * torch.ones(2), "max"), "no order"),
        (lambda g: g.all_reduce(torch.arange(2), "avg"), "does not fit in torch.int64"),
        (lambda g: g.all_gather(torch.ones(3), torch.ones(2)), r"4 elements, but got float32\[3\]"),
        (lambda g: g.all_gather(torch.ones(4), torch.arange(2)), "of that dtype"),
        (lambda g: g.all_to_all(torch.ones(3), torch.ones(3)), "2 equal parts"),
    ],
)
def test_bad_calls(call, message):
    with pytest.raises((RuntimeError, ValueError), match=message):
        inspan.Pool(["cpu", "cpu"]).run(call)


@pytest.mark.parametrize(
    "unsound", [torch.ones(3), torch.ones(1).expand(2, 2)], ids=["early", "late"]
)
def test_a_member_that_carries_on_after_its_error_is_not_a_step_behind(unsound):
    gathered = []

    def steps(group):
        for step in range(2):
            output = unsound if (step, group.rank) == (0, 0) else torch.empty(4)
            with suppress(ValueError, RuntimeError):
                group.all_gather(output, torch.full((2,), float(step)))
                gathered.append(output)

    inspan.Pool(["cpu", "cpu"]).run(steps)
    assert not gathered


@pytest.mark.gpu
@pytest.mark.parametrize("devices", [["cuda:0", "cuda:0"], ["cuda:0", "cpu"]], ids="+".join)
@pytest.mark.parametrize("slow_rank", [0, 1])
def test_collectives_wait_for_slow_streams(devices, slow_rank, monkeypatch):
    monkeypatch.setattr(transfer, "STAGING_BYTES", 300_000)

    def relay(group):
        tensor = torch.zeros(1 << 20, device=group.device)
        received = []
        for step in range(4):
            if group.rank == slow_rank and tensor.is_cuda:
                torch.cuda._sleep(50_000_000)
            tensor.fill_(10 * step + group.rank)
            group.broadcast(tensor, step % 2)
            received.append(tensor.clone())
        return [each.unique().tolist() for each in received]

    assert inspan.Pool(devices).run(relay) == [[[0], [11], [20], [31]]] * 2


@pytest.mark.gpu
@pytest.mark.parametrize("route", [("cpu", "cuda:0"), ("cuda:0", "cpu"), ("cuda:0", "cuda:0")])
def test_copies_through_pinned_memory(route, monkeypatch):
    monkeypatch.setattr(transfer, "STAGING_BYTES", 300_000)
    monkeypatch.setattr(transfer, "has_peer_access", lambda *devices: False)
    source = torch.randn(700, 301, dtype=torch.complex128, device=route[0]).conj().T
    assert torch.equal(transfer.copy_to(torch.device(route[1]), source).cpu(), source.cpu())


@pytest.mark.gpu
@pytest.mark.parametrize("places", [("cpu", "cuda:0"), ("cuda:0", "cpu")])
def test_lazily_negated_views_keep_their_sign_between_devices(places):
    here, there = (torch.full((3,), 1 + 2j, device=place) for place in places)
    transfer.copy(there.real, here.conj().imag)
    transfer.copy(there.conj().imag, here.real)
    assert there.tolist() == [-2 - 1j] * 3
