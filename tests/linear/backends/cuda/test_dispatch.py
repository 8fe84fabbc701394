"""From a call to a plan. The CUDA back end runs on the CPU here, with the stopgap as each plan."""

import random
from functools import partial
from types import SimpleNamespace

import pytest
import torch
from torch.utils._pytree import tree_leaves

from inspan.core.errors import InstallationError
from inspan.linear import Linear, backends, linear, selfcheck
from inspan.linear.backends import cuda, select_backend
from inspan.linear.backends.cuda.gemm import autotune, stopgap
from inspan.linear.backends.reference import ReferenceBackend
from inspan.linear.functional import routes, run_layer
from inspan.linear.projection import Projection
from tests.linear.calls import KINDS, Call, Operators, held_in_fp8, in_fp8, widened
from tests.linear.oracle import differentiate, operands, relative_error, restrided, stock


@pytest.fixture(params=KINDS)
def call(request):
    return Call(request.param)


def strict_plan(problem):
    """The stopgap takes any layout, but a kernel would misread one that it was not planned for."""
    plan, layouts = stopgap.plan(problem), []

    def layout_of(tensor):
        strides = tensor.is_contiguous() or tensor.stride()
        return tensor.shape, strides, tensor.dtype, tensor.data_ptr() % 16, tensor.is_neg()

    def run(*operands):
        layouts.append([layout_of(t) for t in tree_leaves(operands) if torch.is_tensor(t)])
        assert layouts[-1] == layouts[0]
        return plan(*operands)

    return run


@pytest.fixture(autouse=True)
def card(monkeypatch):
    """An H100's context. It lists the problems that get plans, and the inputs that it quantises."""
    card = SimpleNamespace(architecture=90, multiprocessors=132, device=torch.device("cpu"))
    card.problems, card.quantized, card.captures = [], [], False
    card.bind_if_none, reference = lambda: None, ReferenceBackend()

    def quantizer(context, dtype, rows, columns, layout):
        def quantize(x):
            card.quantized.append(x)
            return reference.quantize(x.as_strided((rows, columns), (layout.pitch, 1)))

        return quantize

    monkeypatch.setattr(backends, "is_nvidia", lambda device: device.type == "cpu")
    monkeypatch.setattr(cuda, "context_of", lambda device: card)
    monkeypatch.setattr(autotune, "choose", lambda p: card.problems.append(p) or strict_plan(p))
    monkeypatch.setattr(autotune.launch, "load", lambda source, context: None)
    monkeypatch.setattr(cuda.fp8, "quantizer", quantizer)
    monkeypatch.setattr(cuda.fp8, "quantize", lambda context, matrix: reference.quantize(matrix))
    monkeypatch.setattr(
        cuda.activation_backward, "launch", lambda _, *rest: reference.activation_backward(*rest)
    )
    monkeypatch.setattr(cuda.column_sums, "launch", lambda _, some, __: reference.column_sums(some))
    monkeypatch.setattr(cuda.CudaBackend, "is_capturing", lambda self: card.captures)
    select_backend.cache_clear()
    yield card
    select_backend.cache_clear()


def test_calls_of_one_shape_and_many_layouts(call):
    rng, tensors = random.Random(0), call.tensors(24, 40, 32, "cpu", torch.bfloat16)
    for _ in range(8):
        call.check([restrided(tensor, rng) for tensor in tensors])


def test_each_layer_of_a_call_is_one_problem(card, call):
    x, *rest = call.tensors(24, 40, 32, "cpu")
    rest[-1] = rest[-1].unflatten(0, (2, 12)) if call.has_residual else rest[-1]
    for _ in range(2):
        call.check([x.unflatten(0, (2, 12)), *rest], train=False)
    first, last = card.problems[0], card.problems[-1]
    assert len(card.problems) == 1 + call.is_mlp
    assert (first.rows, first.leading) == (24, (2, 12))
    assert (first.gated, last.residual) == (call.is_gated or bool(call.half), call.has_residual)


@pytest.mark.parametrize("kind", ["layer", "residual", "gated", "triple"])
def test_a_repeated_call_is_not_validated_again(monkeypatch, kind):
    call = Call(kind)
    tensors = call.tensors(24, 40, 32, "cpu")
    modes = torch.enable_grad(), torch.inference_mode(), torch.autocast("cpu", torch.float16)
    expected = [mode(call.ours)(*tensors) for mode in modes]
    monkeypatch.delattr(routes, "prepare")
    assert all(map(torch.equal, [mode(call.ours)(*tensors) for mode in modes], expected))


@pytest.mark.parametrize("casts", [False, True])
def test_nor_is_one_that_records_a_gradient(monkeypatch, call, casts):
    tensors = call.tensors(24, 64, 32, "cpu", torch.float32 if casts else torch.float16)
    tensors[-1] = tensors[-1].half()  # as a residual must be, to fuse
    ours = torch.autocast("cpu", torch.float16, casts)(call.ours)
    cotangent = torch.randn(call.theirs(*widened(tensors)).shape)
    expected = differentiate(ours, tensors, cotangent)
    monkeypatch.delattr(routes, "prepare")
    assert all(map(torch.equal, differentiate(ours, tensors, cotangent), expected))


def test_it_does_not_look_for_its_plans_again_either(monkeypatch, call):
    tensors = [each.requires_grad_() for each in call.tensors(24, 64, 32, "cpu")]
    expected = call.ours(*tensors)
    monkeypatch.delattr(cuda.CudaBackend, "_gemm")
    assert torch.equal(call.ours(*tensors), expected)


def test_training_through_a_layer_does_not_void_its_snapshot():
    layer, x = Linear(64, 32, dtype=torch.float16).quantize(), torch.randn(8, 64).half()
    assert layer(x.requires_grad_()).requires_grad
    assert torch._C._is_cow_tensor(layer.weight)


def test_a_compiler_in_another_thread_does_not_change_what_is_planned(monkeypatch):
    call = Call("mlp residual")
    tensors = [each.requires_grad_() for each in call.tensors(24, 64, 32, "cpu")]
    exact = call.theirs(*widened(tensors))
    for is_compiling in True, False, True:
        monkeypatch.setattr(torch.compiler, "is_compiling", partial(bool, is_compiling))
        assert relative_error(call.ours(*tensors), exact) < 0.002


def test_calls_that_differ_in_one_way_do_not_share_what_is_known(call):
    """Each is compared with torch's after the others have run, in a random order."""
    rng, tensors = random.Random(0), call.tensors(32, 32, 32, "cpu")
    for _ in range(40):
        trains = rng.choices([False, True], [3, 1], k=len(tensors))
        leaves = [t.clone().requires_grad_(own) for t, own in zip(tensors, trains, strict=True)]
        place, casts = rng.randrange(len(tensors)), rng.random() < 0.3
        if rng.random() < 0.5:
            leaves[place] = restrided(leaves[place], rng)
        with torch.set_grad_enabled(rng.random() < 0.7), torch.autocast("cpu", enabled=casts):
            found, eager = call.ours(*leaves), call.theirs(*leaves)
        assert (found.dtype, found.requires_grad) == (eager.dtype, eager.requires_grad)
        assert relative_error(found, call.theirs(*widened(tensors))) < 0.02


def test_a_layer_whose_residual_is_its_input(monkeypatch):
    x, weight, bias = operands(16, 16, 16, "cpu")
    layer, other = Projection(weight, bias), torch.randn_like(x)
    for _ in range(2):
        for residual in x, other:
            expected = stock(*widened([x, weight, bias])) + residual
            assert relative_error(run_layer(x, layer, None, None, residual), expected) < 0.002
        monkeypatch.delattr(routes, "prepare", raising=False)


@pytest.mark.parametrize("trains", [False, True])
def test_a_tensor_that_has_outlived_its_transform(trains):
    (x, weight, bias), escaped = operands(16, 16, 16, "cpu"), []
    expected = linear(x, weight.requires_grad_(trains), bias, "relu")
    torch.func.grad(lambda x: escaped.append(x * 1) or x.float().sum())(x)
    assert relative_error(linear(escaped[0], weight, bias, "relu"), expected.double()) < 0.002


@pytest.mark.filterwarnings("ignore:The PyTorch API of nested tensors")
@pytest.mark.parametrize("place", range(4))
@pytest.mark.parametrize("trains", [False, True])
def test_a_nested_tensor_in_a_known_call_does_not_abort_the_process(place, trains):
    call = Call("residual")
    tensors = [each.requires_grad_(trains) for each in call.tensors(16, 16, 16, "cpu")]
    call.ours(*tensors)
    tensors[place] = torch.nested.nested_tensor([tensors[place].detach()], requires_grad=trains)
    with pytest.raises(RuntimeError, match=r"(?i)nested"):
        call.ours(*tensors)


@pytest.mark.parametrize("trains", [False, True])
@pytest.mark.parametrize("place", range(3))
@pytest.mark.parametrize(
    ("change", "error"),
    [
        (torch.Tensor.bfloat16, TypeError),
        (lambda tensor: tensor.to("meta"), ValueError),
        (lambda tensor: tensor[..., :8], ValueError),
        (torch.Tensor.tolist, TypeError),
    ],
)
def test_a_plan_lets_no_invalid_call_through(place, change, error, trains):
    tensors = [each.requires_grad_(trains) for each in operands(16, 16, 16, "cpu")]
    linear(*tensors)
    tensors[place] = change(tensors[place])
    with pytest.raises(error, match="xpected"):
        linear(*tensors)


def test_nor_one_that_needs_another_route():
    x, weight, bias = operands(16, 16, 16, "cpu")
    y = linear(x, weight, bias)
    assert linear(x, weight, bias.clone().requires_grad_()).requires_grad
    assert torch.equal(linear(torch._neg_view(x), torch._neg_view(weight), bias), y)
    assert relative_error(linear(x.to_sparse(), weight, bias), y.double()) < 0.002
    with torch.autocast("cpu", torch.bfloat16):
        assert linear(x, weight, bias).dtype == torch.bfloat16
    with Operators() as seen:
        linear(x, weight, bias)
    assert seen.names == ["inspan::linear"]
    with pytest.raises(ValueError, match=r"got \['gelu'\]"):
        linear(x, weight, bias, ["gelu"])


@pytest.mark.parametrize("kind", ["gated", "first_half", "triple"])
def test_layers_in_fp8_quantise_their_input_once(card, kind):
    call = Call(kind)
    tensors = call.tensors(24, 64, 32, "cpu")
    found = call.ours(*tensors, project=in_fp8)
    assert len(card.quantized) == 1
    assert relative_error(found, call.theirs(*widened(tensors))) <= 0.06


@pytest.mark.parametrize(
    ("architecture", "rows", "weight_only"), [(90, 1, True), (90, 4096, False), (86, 4096, True)]
)
def test_when_x_stays_in_16_bits(monkeypatch, card, architecture, rows, weight_only):
    card.architecture = architecture
    monkeypatch.setattr(stopgap, "plan", lambda problem: lambda x, *rest: (x, None))
    x, weight, bias = operands(rows, 1024, 1024, "cpu")
    assert (run_layer(x, held_in_fp8(weight, bias)) is x) == weight_only
    assert [problem.weight_only for problem in card.problems] == [weight_only]


@pytest.mark.usefixtures("small_calls_go_to_torch")
class TestCallsThatTheHostLimits:
    def test_in_training_they_are_left_to_torch(self, card, call):
        tensors = [each.requires_grad_() for each in call.tensors(24, 40, 32, "cpu")]
        assert torch.equal(call.ours(*tensors), call.theirs(*tensors))
        with Operators() as seen:
            call.ours(*tensors)
        assert not card.problems
        assert all(name.startswith("aten::") for name in seen.names)

    @pytest.mark.parametrize("training", [False, True])
    def test_so_are_those_whose_weights_autocast_converts(self, card, call, training):
        tensors = [each.requires_grad_() for each in call.tensors(24, 40, 32, "cpu", torch.float32)]
        with torch.autocast("cpu", torch.bfloat16), torch.set_grad_enabled(training):
            assert torch.equal(call.ours(*tensors), call.theirs(*tensors))
        assert not card.problems

    @pytest.mark.parametrize(
        ("change", "error", "message"),
        [
            ({"x": torch.ones(4, 9).half()}, ValueError, r"got \(4, 9\) and \(8, 16\)"),
            ({"bias": torch.ones(1).half()}, ValueError, r"bias of shape \(8,\)"),
            ({"bias": torch.ones(8)}, TypeError, "bias is torch.float32"),
            ({"weight": torch.ones(16).half().requires_grad_()}, ValueError, r"and \(16,\)"),
            ({"activation": "swish"}, ValueError, "got 'swish'"),
            ({"precision": "fp4"}, ValueError, "got 'fp4'"),
        ],
    )
    def test_their_errors_are_still_ours(self, change, error, message):
        x, weight, bias = operands(4, 16, 8, "cpu")
        with pytest.raises(error, match=message):
            linear(**{"x": x, "weight": weight.requires_grad_(), "bias": bias} | change)

    def test_but_not_in_a_graph_or_in_fp8(self, card, call):
        tensors = [each.requires_grad_() for each in call.tensors(24, 40, 32, "cpu")]
        call.ours(*tensors, project=in_fp8)
        card.captures = True
        call.ours(*tensors)
        assert {problem.precision for problem in card.problems} == {"fp8", "full"}

    @pytest.mark.parametrize(
        ("kind", "is_fused"), [("layer", True), ("pair", True), ("residual", False)]
    )
    def test_a_single_layer_with_no_activation_must_be_larger(
        self, monkeypatch, card, kind, is_fused
    ):
        half = 24 * 40 * 32 // 2 * (3 if kind == "pair" else 1)
        monkeypatch.setattr(cuda.CudaBackend, "host_bound_work", lambda self: (half, half))
        call = Call(kind)
        call.ours(*(each.requires_grad_() for each in call.tensors(24, 40, 32, "cpu")))
        assert bool(card.problems) == is_fused

    @pytest.mark.parametrize("setting", ["graph", "autocast"])
    def test_a_group_joins_its_gradients_only_if_that_pays(self, monkeypatch, card, setting):
        monkeypatch.setattr(cuda.CudaBackend, "host_bound_work", lambda self: (70_000, 70_000))
        call = Call("triple")
        tensors = [each.requires_grad_() for each in call.tensors(24, 40, 32, "cpu")]

        def storages():
            gradients = torch.autograd.grad(total, tensors[1::2], retain_graph=True)
            return len({each.untyped_storage().data_ptr() for each in gradients})

        total = call.ours(*tensors).sum()
        assert storages() == 1
        card.captures = setting == "graph"
        with torch.autocast("cpu", torch.bfloat16, setting == "autocast"):
            assert storages() == 3

    def test_nor_in_the_self_check(self, card):
        assert selfcheck._error(SimpleNamespace(device=card.device, rank=0)) == 0
        assert card.problems

    def test_nor_on_a_card_that_is_slow_enough(self, card, call):
        card.multiprocessors = 1e-4
        call.ours(*(each.requires_grad_() for each in call.tensors(24, 40, 32, "cpu")))
        assert card.problems

    @pytest.mark.parametrize("dynamic", [False, True])
    def test_compiled_they_are_left_to_torch_if_their_size_is_known(self, card, compile_, dynamic):
        call = Call("gated")
        tensors = call.tensors(24, 40, 32, "cpu")
        found = compile_(partial(call.ours), dynamic=dynamic)(*tensors)
        assert relative_error(found, call.theirs(*widened(tensors))) < 0.002
        assert bool(card.problems) == dynamic


@pytest.mark.parametrize("kind", ["layer", "triple", "mlp residual"])
def test_gradients_that_have_no_memory(kind):
    call = Call(kind)
    tensors = [each.requires_grad_() for each in call.tensors(8, 16, 16, "cpu")]
    y, wide = call.ours(*tensors), call.theirs(*widened(tensors))
    cotangents = torch.randn(2, *y.shape).half()
    found = torch.autograd.grad(y, tensors, cotangents, True, is_grads_batched=True)
    expected = torch.autograd.grad(wide, tensors, cotangents.double(), is_grads_batched=True)
    assert all(relative_error(a, b.double()) < 0.005 for a, b in zip(found, expected, strict=True))
    zeros = torch._efficientzerotensor(y.shape, dtype=y.dtype)
    assert not any(each.any() for each in torch.autograd.grad(y, tensors, zeros))


@pytest.mark.parametrize("kind", ["layer", "residual", "gated", "triple", "mlp residual"])
def test_a_layer_trains_without_nvrtc(monkeypatch, kind):
    def fail(*arguments):
        raise InstallationError("NVRTC could not be loaded.")

    monkeypatch.setattr(autotune, "_broken", set())
    monkeypatch.setattr(autotune, "_waits", False)
    monkeypatch.setattr(autotune.launch, "load", fail)
    monkeypatch.setattr(cuda.activation_backward, "launch", fail)
    monkeypatch.setattr(cuda.column_sums, "launch", fail)
    call = Call(kind)
    with pytest.warns(UserWarning, match="NVRTC could not be loaded") as caught:
        call.check(call.tensors(24, 40, 32, "cpu"))
    assert len(caught) == 1


@pytest.mark.parametrize("trains", [False, True])
def test_a_layer_in_a_custom_backward_pass_takes_batched_gradients(trains):
    x, weight, _ = operands(8, 16, 16, "cpu")

    class Custom(torch.autograd.Function):
        forward = staticmethod(lambda ctx, x: x @ weight)
        backward = staticmethod(lambda ctx, gradient: linear(gradient, weight))

    weight.requires_grad_()
    y, cotangents = Custom.apply(x.requires_grad_()), torch.randn(2, 8, 16).half()
    (found,) = torch.autograd.grad(y, x, cotangents, create_graph=trains, is_grads_batched=True)
    assert relative_error(found, stock(*widened([cotangents, weight]))) < 0.002
