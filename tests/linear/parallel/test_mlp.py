"""An MLP over several devices, on pools and on real processes."""

import re
import runpy
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from itertools import product

import pytest
import torch

from inspan import Pool
from inspan.linear import MLP, GatedMLP, operators
from inspan.linear.parallel.parts import part_widths
from tests.distributed import jobs
from tests.linear.oracle import assert_as_accurate
from tests.linear.parallel import splitting
from tests.linear.parallel.ranks import brief, data_parallel, everything, split
from tests.linear.parallel.splitting import assert_close, inputs, nested, pair, results

GPU = "cuda:0"
POOLS = [["cpu"] * 2, ["cpu"] * 4, [GPU] * 2, [GPU] * 4, [GPU, "cpu"]]
SUITES = {
    everything: [("gloo", 2, "cpu"), ("nccl", 2, GPU), ("nccl", 2, "cuda"), ("nccl", 4, "cuda")],
    # Four NCCL ranks take turns on their GPU at each collective, and `split` makes thousands.
    brief: [("gloo", 4, "cpu"), ("mpi", 2, "cpu"), ("nccl", 4, GPU)],
    split: [("gloo", 2, GPU), ("gloo", 4, GPU)],
    data_parallel: [("nccl", 1, GPU), ("nccl", 4, GPU)],
}


def case(place, *more):
    marks = [pytest.mark.gpu] if {GPU, "cuda"} & set(place) else []
    return pytest.param(place, *more, id="-".join(map(str, [*place, *more[-1:]])), marks=marks)


@pytest.mark.parametrize("check", jobs.checks_of(splitting))
@pytest.mark.parametrize("names", [case(names) for names in POOLS])
@pytest.mark.parametrize("kind", [MLP, GatedMLP])
def test_on_a_pool(names, check, kind):
    getattr(splitting, check)(Pool(names), names[0], kind)


@pytest.mark.parametrize(
    ("job", "suite", "check"),
    [
        case(job, suite, check)
        for suite, its_jobs in SUITES.items()
        for job in its_jobs
        for check in jobs.cases_of(suite, *job)
    ],
)
@pytest.mark.slow
def test_on_ranks(job, suite, check):
    jobs.assert_passed(suite, check, *job)


def test_parts_are_nearly_equal_and_aligned():
    assert part_widths(3072, 4) == [768] * 4
    assert part_widths(37, 2) == [16, 21]
    for hidden, members in product(range(8, 100), range(1, 9)):
        widths = part_widths(hidden, members)
        assert (len(widths), sum(widths)) == (members, hidden)
        assert 0 < min(widths) >= max(widths) - 8
        assert hidden < 8 * members or not any(width % 8 for width in widths[:-1])


def test_devices_are_named_as_for_any_engine(devices, monkeypatch):
    monkeypatch.setenv("INSPAN_DEVICES", ",".join(devices))
    for ours in MLP(6, 37, devices=",".join(devices)), MLP(6, 37).split():
        assert [str(part.device) for part in ours.fc2.parameters()][:-1] == devices


def test_the_input_may_be_on_any_device(devices):
    for device in {"cpu", *devices}:
        ours, stock = pair(devices, device)
        x = inputs(device)
        assert ours(x).device == x.device
        assert_close(results(ours, x), results(stock, x))


@pytest.mark.parametrize("kind", [MLP, GatedMLP])
def test_each_part_runs_the_fused_kernels(kind, monkeypatch):
    calls = []

    def spy(name, real, *arguments, **options):
        calls.append((name, tuple(arguments[1].shape), arguments[3]))
        return real(*arguments, **options)

    for name in "linear", "GEMM_ACTIVATION_BACKWARD":
        monkeypatch.setattr(operators, name, partial(spy, name, getattr(operators, name)))
    ours = kind(6, 32, 5, dtype=torch.bfloat16, activation="gelu", devices=["cpu"] * 2)
    ours(inputs("cpu", dtype=torch.bfloat16)).sum().backward()
    part = [("linear", (16, 6), "gelu"), ("linear", (5, 16), None)]
    part += [("GEMM_ACTIVATION_BACKWARD", (5, 16), "gelu")]
    assert sorted(calls) == sorted(part * 2)


def test_a_gate_and_its_up_projection_need_one_precision():
    ours = GatedMLP(6, 32, devices=["cpu"] * 2)
    ours.up_proj.precision = "fp8"
    with pytest.raises(ValueError, match="'full' and 'fp8'"):
        ours(torch.ones(6))


def test_a_failing_member_leaves_the_mlp_usable(monkeypatch):
    ours, stock = pair(["cpu"] * 2, "cpu")
    x, real = inputs("cpu"), operators.GEMM_ACTIVATION_BACKWARD

    def exhausted_on_the_wider_part(gradient, weight, *rest):
        if weight.shape[1] == 21:
            raise torch.OutOfMemoryError("no room")
        return real(gradient, weight, *rest)

    with monkeypatch.context() as patch:
        patch.setattr(operators, "GEMM_ACTIVATION_BACKWARD", exhausted_on_the_wider_part)
        with pytest.raises(torch.OutOfMemoryError, match="no room"):
            results(ours, x)
    assert_close(results(ours, x), results(stock, x))


def test_compiled_models_run_it_between_their_graphs():
    ours, stock = (nested(mlp, "cpu") for mlp in pair(["cpu"] * 2, "cpu"))
    x = inputs("cpu", 7, 3)
    compiled = torch.compile(lambda model, x: model(x), backend="aot_eager")
    assert_close(results(ours, x, compiled), results(stock, x))
    with pytest.raises(RuntimeError, match="A split MLP runs between graphs"):
        torch.compile(lambda x: ours(x), backend="eager", fullgraph=True)(x)


def test_the_example_in_the_manual_runs(tmp_path):
    page = (jobs.ROOT / "docs" / "linear.md").read_text(encoding="utf-8")
    (code,) = (block for block in re.findall(r"(?s)```python\n(.*?)```", page) if "split" in block)
    (script := tmp_path / "example.py").write_text(code)
    names = runpy.run_path(str(script))
    assert_close(names["plain"](names["x"]), names["mlp"](names["x"]))


def test_threads_share_one_mlp():
    ours, stock = pair(["cpu"] * 2, "cpu")
    batches = [inputs("cpu") for _ in range(8)]

    def gradient(model, x):
        return torch.autograd.grad(model(x).square().sum(), x)

    with ThreadPoolExecutor(4) as threads:
        found = list(threads.map(gradient, [ours] * 8, batches))
    assert_close(found, [gradient(stock, x) for x in batches])


@pytest.mark.gpu
@pytest.mark.parametrize("members", [2, 4])
@pytest.mark.parametrize("kind", [MLP, GatedMLP])
def test_large_layers_follow_the_callers_stream(members, kind):
    with torch.cuda.stream(torch.cuda.Stream()):
        ours, stock = pair([GPU] * members, GPU, kind, (1024, 4096, 1024), dtype=torch.bfloat16)
        x = inputs(GPU, 2048, 1024, dtype=torch.bfloat16)

        def late(model, x):
            torch.cuda._sleep(50_000_000)
            return model(x * 2)

        eager = results(stock, x, late)
        exact = results(stock.double(), x.double(), late)
        for _ in range(2):  # the first call waits for the GPU as it chooses kernels
            for key, found in results(ours, x, late).items():
                assert_as_accurate(found, eager[key], exact[key])
