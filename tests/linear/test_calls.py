"""Gated layers, residuals, MLPs and groups, on every back end and provider."""

import math
import random
from functools import partial

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.checkpoint import checkpoint, create_selective_checkpoint_contexts
from torch.utils.flop_counter import FlopCounterMode

from inspan.linear import gated_linear, operators
from inspan.linear.backends import select_backend
from inspan.linear.functional import run_group, run_layer
from inspan.linear.precisions import is_weight_only
from inspan.linear.projection import Projection
from tests.linear import providers
from tests.linear.calls import KINDS, Call, Operators, held_in_fp8, in_fp8, widened
from tests.linear.oracle import (
    ACTIVATIONS,
    assert_as_accurate,
    compare,
    differentiate,
    operands,
    random_size,
    relative_error,
    restrided,
    stock,
)
from tests.linear.test_precisions import FP8_BOUND, rounded_to_fp8

SIZES = pytest.mark.parametrize("size", [(136, 200, 272), (67, 45, 131)], ids=["aligned", "odd"])
# For what no kernel decides: every kind of call on the CPU, and two that have all parts on a GPU.
CALLS = pytest.mark.parametrize(
    ("any_device", "call"),
    [("cpu", kind) for kind in KINDS]
    + [pytest.param("gpu", k, marks=pytest.mark.gpu) for k in ("gated mlp residual", "triple")],
    indirect=True,
)


@pytest.fixture(params=KINDS)
def call(request):
    return Call(request.param)


def saved_bytes(function, *tensors):
    storages = {}

    def pack(tensor):
        storage = tensor.untyped_storage()
        storages[storage.data_ptr()] = storage.nbytes()
        return tensor

    with torch.autograd.graph.saved_tensors_hooks(pack, lambda tensor: tensor):
        y = function(*tensors)
    assert y.requires_grad
    return sum(storages.values())


class TestValuesAndGradients:
    @SIZES
    def test_every_call(self, device, call, size):
        call.check(call.tensors(*size, device, torch.bfloat16))
        call.check(call.tensors(*size, device, torch.bfloat16, bias=False))

    @pytest.mark.parametrize("activation", ACTIVATIONS)
    @pytest.mark.parametrize("kind", ["gated", "gated mlp"])
    def test_every_activation(self, any_device, kind, activation):
        call = Call(kind, activation)
        call.check(call.tensors(72, 40, 136, any_device))

    @pytest.mark.parametrize("seed", range(len(KINDS)))
    def test_random_shapes_and_strides(self, device, seed):
        rng, call = random.Random(seed), Call(KINDS[seed])
        tensors = call.tensors(*(random_size(rng) + 1 for _ in range(3)), device, torch.bfloat16)
        call.check([restrided(tensor, rng) for tensor in tensors])

    @pytest.mark.parametrize(
        "view",
        [
            lambda x: x[0],
            lambda x: x[None],
            lambda x: x.unflatten(0, (2, 3, 4)),
            lambda x: x.unflatten(0, (4, 6)).transpose(0, 1),
            lambda x: x[:0],
        ],
    )
    def test_leading_dimensions(self, device, call, view):
        tensors = call.tensors(24, 40, 32, device, torch.bfloat16)
        for place in (0, -1)[: 1 + call.has_residual]:
            tensors[place] = view(tensors[place])
        call.check(tensors, train=False)  # the second call finds the plan of the first
        call.check(tensors)

    @CALLS
    def test_each_tensor_trained_alone(self, any_device, call):
        tensors = call.tensors(24, 40, 32, any_device, torch.bfloat16)
        for place in range(len(tensors)):

            def of_one(function, tensor, place=place):
                others = [each.to(tensor.dtype) for each in tensors]
                return function(*others[:place], tensor, *others[place + 1 :])

            compare(partial(of_one, call.ours), partial(of_one, call.theirs), [tensors[place]])

    @SIZES
    @pytest.mark.parametrize("bias", [False, True])
    @pytest.mark.parametrize("kind", ["pair", "triple"])
    def test_a_group_of_short_gemms_joins_them(self, monkeypatch, any_device, kind, bias, size):
        call = Call(kind)
        x, *rest = call.tensors(*size, any_device, torch.bfloat16, bias)
        limit = 2 * math.prod(size) + 1, math.inf  # just over the widest layer's
        backend = type(select_backend(x.device, x.dtype))
        monkeypatch.setattr(backend, "host_bound_work", lambda self: limit)
        call.check([x[None], *rest])

        leaves = [each.requires_grad_() for each in rest if each is not None]
        for _ in range(2):
            call.ours(x, *rest).backward(torch.ones_like(y := call.theirs(x, *rest)))
        weights = [weight.grad for weight in rest[::2]]
        assert len({each.untyped_storage().data_ptr() for each in weights}) == 1
        for leaf, once in zip(leaves, torch.autograd.grad(y.sum(), leaves), strict=True):
            assert relative_error(leaf.grad, 2 * once.double()) < 0.01

    def test_a_group_of_which_one_result_is_used(self, any_device):
        tensors = Call("triple").tensors(24, 40, 32, any_device)[:5]

        def ours(x, *p):
            return run_group(x, [Projection(*p[:2]), Projection(*p[2:])])[1]

        leaves = [tensor.clone().requires_grad_() for tensor in tensors]
        ours(*leaves).sum().backward()
        assert [leaf.grad is None for leaf in leaves] == [False, True, True, False, False]
        compare(lambda x, *p: ours(x, *tensors[1:3], *p), stock, [tensors[0], *tensors[3:]])

    @CALLS
    def test_results_may_be_changed_in_place(self, any_device, call):
        tensors = call.tensors(24, 40, 32, any_device)
        compare(lambda *t: call.ours(*t).mul_(2), lambda *t: call.theirs(*t) * 2, tensors)

    @pytest.mark.parametrize("kind", ["layer", "residual", "gated mlp residual", "triple"])
    def test_nor_are_they_views_if_x_has_leading_dimensions(self, device, kind):
        """Autograd would refuse to change those of a group, and FSDP2 would lose its hooks."""
        call = Call(kind)
        x, *rest = (each.requires_grad_() for each in call.tensors(24, 40, 32, device))
        x, rest[-1] = x[None], rest[-1][None] if call.has_residual else rest[-1]
        layers = [Projection(*pair) for pair in zip(rest[::2], rest[1::2], strict=False)]
        for y in run_group(x, layers) if kind == "triple" else [call.ours(x, *rest)]:
            assert y.mul_(2)._base is None

    def test_a_group_does_not_save_an_input_that_torch_would_copy(self, any_device):
        def step(function, x, *rest):
            x = (x * 1).unflatten(0, (4, 6)).transpose(0, 1)
            return x.add_(function(x, *rest)[..., :40])

        call = Call("pair")
        tensors = call.tensors(24, 40, 32, any_device)
        compare(partial(step, call.ours), partial(step, call.theirs), tensors)

    def test_the_public_function(self, any_device):
        call = Call("gated")
        x, gate, gate_bias, up, up_bias = call.tensors(24, 40, 32, any_device)
        found = gated_linear(x, gate, up, gate_bias, up_bias)
        assert torch.equal(found, call.ours(x, gate, gate_bias, up, up_bias))


class TestWhatDoesNotFuse:
    @pytest.mark.parametrize("kind", ["gated", "triple", "gated mlp"])
    @pytest.mark.parametrize("place", [2, 4])
    def test_one_layer_without_a_bias(self, any_device, kind, place):
        call = Call(kind)
        tensors = call.tensors(24, 40, 32, any_device)
        tensors[place] = None
        call.check(tensors)

    @pytest.mark.parametrize("kind", ["residual", "mlp residual"])
    @pytest.mark.parametrize(
        "change", [lambda r: r[0], lambda r: r.expand(2, -1, -1), torch.Tensor.float]
    )
    def test_a_residual_of_another_form(self, any_device, kind, change):
        call = Call(kind)
        *tensors, residual = call.tensors(24, 40, 32, any_device)
        call.check([*tensors, residual], train=False)  # whose plan must not be taken
        call.check([*tensors, change(residual)])

    @pytest.mark.parametrize("kind", ["gated", "triple", "gated mlp"])
    def test_layers_of_several_precisions(self, any_device, kind):
        providers.skip_without_fp8(any_device)
        call, makers = Call(kind), iter([Projection, in_fp8, held_in_fp8])
        tensors = call.tensors(24, 64, 32, any_device)
        found = call.ours(*tensors, project=lambda *pair: next(makers)(*pair))
        assert 0.005 < relative_error(found, call.theirs(*widened(tensors))) <= FP8_BOUND

    @CALLS
    def test_other_dtypes_and_subclasses(self, any_device, call):
        class Marked(torch.Tensor):
            pass

        tensors = call.tensors(5, 7, 3, any_device, torch.float32)
        assert torch.equal(call.ours(*tensors), call.theirs(*tensors))
        x, *rest = call.tensors(5, 7, 3, any_device)
        call.ours(x, *rest)
        assert type(call.ours(x.as_subclass(Marked), *rest)) is Marked

    def test_a_batch_of_gated_weights(self, any_device):
        x, gate, _, up, _ = Call("gated").tensors(24, 40, 32, any_device)
        batches = [x, gate.view(2, 16, 40), up.view(2, 16, 40)]
        compare(gated_linear, lambda x, g, u: stock(x, g, None, "silu") * stock(x, u), batches)


class TestFp8:
    @SIZES
    def test_values_and_gradients(self, device, call, size):
        providers.skip_without_fp8(device)
        tensors = call.tensors(*size, device, torch.bfloat16)
        ours, wide = partial(call.ours, project=in_fp8), widened(tensors)
        rounded = call.theirs(
            *wide, affine=lambda x, w, b: stock(rounded_to_fp8(x), rounded_to_fp8(w), b)
        )
        # Between two layers, a value that differs in its last bit may round to another e4m3 value.
        assert relative_error(ours(*tensors), rounded) <= (0.03 if call.is_mlp else 0.01)
        cotangent = torch.randn(rounded.shape)
        found = differentiate(ours, tensors, cotangent)
        for pair in zip(found, differentiate(call.theirs, wide, cotangent), strict=True):
            assert relative_error(*pair) <= (2**0.5 if call.is_mlp else 1) * FP8_BOUND

    @pytest.mark.parametrize("size", [(3, 200, 272), (5, 45, 131), (520, 200, 272)], ids=str)
    def test_weights_that_are_held_in_fp8(self, device, call, size):
        x, *rest = tensors = call.tensors(*size, device, torch.bfloat16)
        wide = widened(tensors)
        for place in range(1, len(rest), 2):
            wide[place] = rounded_to_fp8(wide[place])
        ours, exact = partial(call.ours, project=held_in_fp8), call.theirs(*wide)
        leaves_x = is_weight_only(size[0], size[1], 4 * size[2])
        bound = 0.01 if leaves_x else FP8_BOUND
        assert relative_error(ours(*tensors), exact) <= bound
        assert relative_error(ours(x[None], *rest)[0], exact) <= bound

        cotangent = torch.randn(exact.shape)
        found = differentiate(lambda x, b: ours(x, rest[0], b, *rest[2:]), tensors[:3:2], cotangent)
        expected = differentiate(
            lambda x, b: call.theirs(x, wide[1], b, *wide[3:]), wide[:3:2], cotangent
        )
        assert max(map(relative_error, found, expected)) <= bound

    def test_a_large_call_rounds_x_too(self, device):
        providers.skip_without_fp8(device)
        x, weight, bias = operands(520, 200, 272, device, torch.bfloat16)
        assert not is_weight_only(520, 200, 272)
        exact = stock(rounded_to_fp8(x), rounded_to_fp8(weight), bias.double())
        assert relative_error(run_layer(x, held_in_fp8(weight, bias)), exact) <= 0.01

    @pytest.mark.parametrize("dtype", [torch.float32, torch.float64], ids=str)
    def test_a_held_weight_takes_any_input(self, any_device, dtype):
        x, weight, bias = operands(3, 40, 24, any_device, dtype)
        run = partial(run_layer, layer=held_in_fp8(weight, bias), activation="gelu")
        exact = stock(x.double(), rounded_to_fp8(weight), bias.double(), "gelu")
        nested = torch.nested.nested_tensor([x[:1], x[1:]], layout=torch.jagged)
        for y in run(x), torch.vmap(run)(x), run(nested).values():
            assert y.dtype == dtype
            assert relative_error(y, exact) <= 0.01


class TestWithTorch:
    @CALLS
    def test_second_derivatives(self, any_device, call):
        def penalty(function, *tensors):
            with torch.enable_grad():
                x = tensors[0] if tensors[0].requires_grad else tensors[0].detach().requires_grad_()
                y = function(x, *tensors[1:])
                return torch.autograd.grad(y.square().sum(), x, create_graph=True)[0]

        tensors = call.tensors(24, 40, 32, any_device, torch.bfloat16)
        compare(partial(penalty, call.ours), partial(penalty, call.theirs), tensors)

    @CALLS
    def test_batched_gradients(self, any_device, call):
        x, *rest = call.tensors(8, 16, 24, any_device)
        results = [function(x.requires_grad_(), *rest) for function in (call.ours, call.theirs)]
        cotangents = torch.randn(3, *results[0].shape).to(x)
        found, expected = (
            torch.autograd.grad(y, x, cotangents, is_grads_batched=True)[0] for y in results
        )
        assert relative_error(found, expected.double()) < 0.003

    @CALLS
    def test_transforms(self, any_device, call):
        def gradient(function, x, *rest):
            return torch.func.grad(lambda x: function(x, *rest).sum())(x)

        tensors = call.tensors(8, 16, 24, any_device)
        compare(partial(gradient, call.ours), partial(gradient, call.theirs), tensors, train=False)

    @CALLS
    def test_autocast(self, any_device, call):
        def run(function, *tensors):
            with torch.autocast(tensors[0].device.type, torch.bfloat16):
                return function(*tensors)

        tensors = call.tensors(24, 40, 72, any_device, torch.float32)
        compare(partial(run, call.ours), partial(run, call.theirs), tensors)

    @CALLS
    def test_one_compiled_graph(self, any_device, compile_, call):
        x, *rest = call.tensors(24, 40, 32, any_device)
        compare(compile_(call.ours), call.theirs, [x[None], *rest])

    @pytest.mark.parametrize("kind", ["residual", "gated mlp", "first_half", "triple"])
    @pytest.mark.parametrize("project", [in_fp8, held_in_fp8])
    def test_one_compiled_graph_in_fp8(self, any_device, compile_, kind, project):
        providers.skip_without_fp8(any_device)
        call = Call(kind)
        x, *rest = call.tensors(24, 40, 32, any_device)
        layers = [project(*pair) for pair in zip(rest[::2], rest[1::2], strict=False)]

        def run(x):
            remaining = iter(layers)
            return call.ours(x, *rest, project=lambda *pair: next(remaining))

        compiled, cotangent = compile_(run, dynamic=True), torch.randn(run(x).shape)
        assert torch.equal(compiled(x), run(x))
        for pair in zip(*(differentiate(f, [x], cotangent) for f in (compiled, run)), strict=True):
            assert relative_error(pair[0], pair[1].double()) < 0.002

    @pytest.mark.parametrize("kind", ["gated", "second_half", "gated mlp residual", "triple"])
    def test_opcheck(self, any_device, kind):
        class Checking(TorchDispatchMode):
            def __torch_dispatch__(self, operator, types, arguments=(), keywords=None):
                if operator.namespace == "inspan":
                    cases.append((operator, arguments))
                return operator(*arguments, **(keywords or {}))

        call, cases = Call(kind, "gelu"), []
        x, *rest = tensors = call.tensors(16, 16, 16, any_device)
        with Checking():
            differentiate(call.ours, tensors, call.theirs(*tensors))
            call.ours(x, *rest, project=held_in_fp8)
            call.ours(x.clone().requires_grad_(), *rest, project=held_in_fp8)
        assert len(cases) >= 2
        for place, (operator, arguments) in enumerate(cases):
            leaves = [
                each.detach().requires_grad_(place == 0) if torch.is_tensor(each) else each
                for each in arguments
            ]
            assert set(torch.library.opcheck(operator, leaves).values()) == {"SUCCESS"}

    @pytest.mark.parametrize("project", [Projection, held_in_fp8])
    @torch.no_grad()
    @CALLS
    def test_a_dispatch_mode_sees_only_operators_of_ours(self, any_device, call, project):
        x, *rest = call.tensors(24, 48, 32, any_device)
        layers = iter([project(*pair) for pair in zip(rest[::2], rest[1::2], strict=False)])
        with Operators() as seen:
            call.ours(x, *rest, project=lambda *pair: next(layers))
        computing = [n for n in seen.names if not n.startswith(("aten::cat", "aten::slice"))]
        assert len(computing) == 1 + call.is_mlp
        assert all(name.startswith("inspan::") for name in computing)

    @CALLS
    def test_flops_are_counted(self, any_device, call):
        tensors, counts = call.tensors(5, 16, 24, any_device), []
        for function in call.ours, call.theirs:
            with FlopCounterMode(display=False) as counter:
                differentiate(function, tensors, function(*tensors))
            counts.append(counter.get_total_flops())
        assert counts[0] == counts[1]

    @CALLS
    def test_checkpointing_with_a_profiler_over_one_pass(self, any_device, call):
        x, *rest = call.tensors(16, 16, 16, any_device)
        (expected,) = torch.autograd.grad(call.ours(x.requires_grad_(), *rest).sum(), x)
        loss = checkpoint(call.ours, x, *rest, use_reentrant=False).sum()
        with FlopCounterMode(display=False):
            loss.backward()
        assert torch.equal(x.grad, expected)

    @CALLS
    def test_no_more_is_saved_than_by_eager(self, any_device, call):
        tensors = [each.requires_grad_() for each in call.tensors(64, 16, 48, any_device)]
        assert saved_bytes(call.ours, *tensors) <= saved_bytes(call.theirs, *tensors)

    @pytest.mark.parametrize("place", [-3, -2, -1], ids=["weight", "bias", "residual"])
    def test_nor_if_no_gradient_passes_the_activation(self, any_device, place):
        call = Call("gated mlp residual")
        tensors = call.tensors(512, 16, 48, any_device)
        tensors[place].requires_grad_()
        weight = tensors[-3].nbytes  # which exists anyway
        assert saved_bytes(call.ours, *tensors) <= saved_bytes(call.theirs, *tensors) + weight

    @pytest.mark.gpu
    def test_nor_if_autocast_converts_a_weight_that_is_used_again(self):
        def recur(function, x, *parameters):
            with torch.autocast("cuda", torch.float16):
                for _ in range(4):
                    x = function(x, *parameters)
            return x

        call = Call("gated mlp")
        x, *rest = call.tensors(24, 40, 136, providers.GPU, torch.float32)
        tensors = [x, *map(torch.nn.Parameter, rest)]
        functions = partial(recur, call.ours), partial(recur, call.theirs)
        assert saved_bytes(functions[0], *tensors) <= saved_bytes(functions[1], *tensors)
        found, expected = (torch.autograd.grad(f(*tensors).sum(), tensors[1])[0] for f in functions)
        assert relative_error(found, expected.double()) < 0.01

    def test_selective_checkpointing_can_keep_the_operators(self):
        call, counts = Call("gated mlp"), []
        tensors = [each.requires_grad_() for each in call.tensors(8, 16, 24, "cpu")]
        keeping = partial(create_selective_checkpoint_contexts, [torch.ops.inspan.mlp.default])
        for run in (
            call.ours,
            partial(checkpoint, call.ours, use_reentrant=False, context_fn=keeping),
        ):
            with FlopCounterMode(display=False) as counter:
                run(*tensors).sum().backward()
            counts.append(counter.get_total_flops())
        assert counts[0] == counts[1]

    def test_symbolic_tracing(self, any_device):
        call = Call("gated mlp residual")
        x, *rest = call.tensors(8, 16, 24, any_device)
        traced = torch.fx.symbolic_trace(lambda x: call.ours(x, *rest))
        assert relative_error(traced(x), call.theirs(*widened([x, *rest]))) < 0.002

    def test_an_operator_that_was_traced_without_gradients_refuses_them(self):
        x, gate, _, up, _ = Call("gated").tensors(8, 16, 24, "cpu")
        with pytest.raises(RuntimeError, match="traced without gradients"):
            operators.LINEAR(x.requires_grad_(), gate, None, "relu", "full", False, up=up)


@pytest.mark.gpu
@pytest.mark.usefixtures("small_calls_go_to_torch")
def test_a_small_training_step_is_fused_only_in_a_graph(compile_):
    call = Call("gated mlp residual")
    tensors = call.tensors(24, 40, 32, providers.GPU)
    cotangent = torch.randn_like(tensors[-1])
    eager = differentiate(call.theirs, tensors, cotangent)
    for function in call.ours, compile_(call.ours):
        assert torch.equal(differentiate(function, tensors, cotangent)[0], eager[0])

    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        captured = differentiate(call.ours, tensors, cotangent)
    graph.replay()
    assert "MlpFunction" in captured[0].grad_fn.name()
    exact = differentiate(call.theirs, widened(tensors), cotangent)
    for results in zip(captured, eager, exact, strict=True):
        assert_as_accurate(*results)
