"""Working with the rest of torch: autograd, compiling, transforms, autocast and modules."""

import copy
import io
from functools import partial

import pytest
import torch
from torch import nn
from torch.autograd import forward_ad
from torch.utils.checkpoint import CheckpointError, checkpoint
from torch.utils.flop_counter import FlopCounterMode

from inspan.linear import MLP, Linear, fuse, linear, operators
from inspan.linear.activations import needs_preact
from tests.linear import providers
from tests.linear.oracle import (
    ACTIVATIONS,
    assert_as_accurate,
    compare,
    operands,
    relative_error,
    stock,
)

ours, theirs = (partial(function, activation="gelu") for function in (linear, stock))


def leaves(*tensors):
    return [tensor.requires_grad_() for tensor in tensors]


def fused_pair():
    return fuse(nn.Sequential(nn.Linear(16, 16), nn.GELU()), report=None)


class TestAutograd:
    @pytest.mark.parametrize("activation", ACTIVATIONS)
    @pytest.mark.parametrize(("of_x", "batch"), [((), ()), ((2,), (2,)), ((), (2,))])
    def test_first_and_second_derivatives(self, activation, of_x, batch):
        shapes = (*of_x, 3, 4), (*batch, 5, 4), (*batch, 5)
        tensors = leaves(*(torch.randn(shape, dtype=torch.float64) for shape in shapes))

        def layer(*tensors):
            return operators.LINEAR(*tensors, activation, "full", needs_preact(activation), None)[0]

        assert torch.autograd.gradcheck(layer, tensors, check_batched_grad=True)
        assert torch.autograd.gradgradcheck(layer, tensors)

    @pytest.mark.parametrize("activation", ACTIVATIONS[1:])
    @pytest.mark.parametrize("trained", [range(5), [0], [1], [2], [3], [4]], ids=str)
    def test_those_of_two_layers(self, activation, trained):
        tensors = (
            operands(3, 4, 5, "cpu", torch.float64) + operands(1, 5, 2, "cpu", torch.float64)[1:]
        )
        leaves(*(tensors[place] for place in trained))

        def layers(*tensors):
            return operators.MLP(*tensors, activation, "full")[0]

        assert torch.autograd.gradcheck(layers, tensors)
        assert torch.autograd.gradgradcheck(layers, tensors)

    def test_a_gradient_penalty(self, any_device):
        def penalty(layer, tensors):
            x, weight, bias = leaves(*(tensor.detach() for tensor in tensors))
            (slope,) = torch.autograd.grad(layer(x, weight, bias).sum(), x, create_graph=True)
            return torch.autograd.grad(slope.square().sum(), weight)[0]

        tensors = operands(16, 24, 32, any_device)
        exact = penalty(theirs, [tensor.double() for tensor in tensors])
        assert_as_accurate(penalty(ours, tensors), penalty(theirs, tensors), exact)

    def test_the_result_may_be_changed_in_place(self, any_device):
        x, weight, bias = operands(16, 24, 32, any_device)
        for rows in x, x.view(2, 8, 24):
            compare(lambda *t: ours(*t).mul_(2), lambda *t: theirs(*t) * 2, [rows, weight, bias])

    @pytest.mark.parametrize("reentrant", [False, True])
    def test_checkpointing(self, any_device, reentrant):
        mlp = MLP(16, 32, device=any_device, dtype=torch.bfloat16)
        x, again = leaves(*torch.randn(8, 16).to(mlp.fc1.weight).repeat(2, 1, 1).unbind())
        mlp(x).sum().backward()
        checkpoint(mlp, again, use_reentrant=reentrant).sum().backward()
        assert torch.equal(x.grad, again.grad)

    @pytest.mark.parametrize("build", [lambda: Linear(16, 16), lambda: MLP(16, 16), fused_pair])
    def test_a_profiler_over_one_pass_of_checkpointing(self, any_device, build):
        model = build().to(any_device, torch.bfloat16)
        (x,) = leaves(torch.randn(16, 16).to(any_device, torch.bfloat16))
        (expected,) = torch.autograd.grad(model(x).sum(), x)
        loss = checkpoint(model, x, use_reentrant=False).sum()
        with FlopCounterMode(display=False):
            loss.backward()
        assert torch.equal(x.grad, expected)

    def test_a_hook_over_one_pass_of_checkpointing_is_an_error(self):
        model = nn.Sequential(fused_pair(), nn.Linear(16, 16)).bfloat16()
        (x,) = leaves(torch.randn(16, 16).bfloat16())
        with model[0][0].register_forward_hook(lambda *arguments: None):
            loss = checkpoint(model, x, use_reentrant=False).sum()
        with pytest.raises(CheckpointError):
            loss.backward()

    def test_backward_under_another_autocast(self, device):
        mlp = MLP(16, 32, device=device, dtype=torch.float16)
        (x,) = leaves(torch.randn(8, 16).to(mlp.fc1.weight))
        (expected,) = torch.autograd.grad(mlp(x).sum(), x)
        loss = mlp(x).sum()
        with torch.autocast(x.device.type, torch.bfloat16):
            assert relative_error(torch.autograd.grad(loss, x)[0], expected.double()) < 0.01


class TestCompiling:
    @pytest.mark.parametrize("activation", [None, "relu", "gelu"])
    def test_opcheck(self, any_device, activation):
        x, weight, bias = leaves(*operands(16, 16, 16, any_device))
        options = activation, "full", needs_preact(activation), None
        batch = weight.detach().view(2, 8, 16).requires_grad_()
        cases = [
            (operators.LINEAR, (x, weight, bias, *options)),
            (operators.LINEAR, (x, batch, None, *options)),
        ]
        if activation:
            data = x.detach(), weight.detach().T, x.detach().clone()
            cases += [
                (operators.MLP, (x, weight, bias, weight, None, activation, "full")),
                (operators.ACTIVATION_BACKWARD, (*data[:2], activation)),
                (operators.GEMM_ACTIVATION_BACKWARD, (*data, activation)),
            ]
        for case in cases:
            assert set(torch.library.opcheck(*case).values()) == {"SUCCESS"}

    @pytest.mark.parametrize("dynamic", [False, True])
    def test_one_graph(self, any_device, compile_, dynamic):
        compiled = compile_(ours, dynamic=dynamic)
        x, weight, bias = operands(24, 16, 40, any_device)
        compare(compiled, theirs, [x.view(2, 12, 16), weight, bias])
        compare(compiled, theirs, [x.view(2, 12, 16), weight.view(2, 20, 16), None])

    @pytest.mark.gpu
    def test_inductor_with_cuda_graphs(self):
        mlp = MLP(64, 128, device=providers.GPU, dtype=torch.bfloat16)
        compiled = torch.compile(mlp, fullgraph=True, mode="reduce-overhead")
        for _ in range(4):
            (x,) = leaves(torch.randn(32, 64).to(mlp.fc1.weight))
            found, expected = (torch.autograd.grad(f(x).sum(), x)[0] for f in (compiled, mlp))
            assert relative_error(found, expected.double()) < 0.01

    def test_modules_under_autocast(self, any_device, compile_):
        model = nn.Sequential(MLP(16, 32), Linear(16, 8, activation="silu")).to(any_device)
        x = torch.randn(4, 6, 16, device=any_device)
        with torch.autocast(x.device.type, torch.bfloat16):
            results = compile_(model)(x), model(x)
        found, expected = (torch.autograd.grad(y.sum(), model[0].fc1.bias)[0] for y in results)
        assert torch.equal(*results)
        assert torch.equal(found, expected)

    @pytest.mark.filterwarnings("ignore")
    @pytest.mark.parametrize(
        "trace",
        [
            lambda model, x: torch.export.export(model, (x,)).module(),
            lambda model, x: torch.export.export(model, (x,), strict=True).module(),
            lambda model, x: torch.fx.symbolic_trace(model),
            torch.jit.trace,
        ],
    )
    def test_tracers_see_the_computation(self, any_device, trace):
        mlp = MLP(16, 32, device=any_device, dtype=torch.float16)
        example, x = torch.randn(2, 4, 16).to(mlp.fc1.weight)
        with torch.no_grad():
            traced = trace(mlp, example)
        assert relative_error(traced(x), mlp(x).double()) < 0.002


class TestTransforms:
    @pytest.mark.parametrize("compiled", [False, True])
    def test_per_sample_gradients(self, any_device, compile_, compiled):
        def gradients(layer, x, weight, bias):
            of_one = torch.func.grad(lambda w, row: layer(row, w, bias).sum())
            return torch.vmap(of_one, (None, 0))(weight, x)

        found = partial(gradients, ours)
        tensors = operands(8, 16, 8, any_device)
        compare(compile_(found) if compiled else found, partial(gradients, theirs), tensors, False)

    def test_forward_mode(self, any_device):
        def tangent(layer, x, weight, bias):
            with forward_ad.dual_level():
                return forward_ad.unpack_dual(layer(forward_ad.make_dual(x, x), weight, bias))[1]

        tensors = operands(8, 16, 8, any_device)
        compare(partial(tangent, ours), partial(tangent, theirs), tensors, train=False)
        with pytest.raises(NotImplementedError, match="forward-mode"):
            tangent(partial(linear, precision="fp8"), *tensors)

    def test_flops_are_counted(self, any_device):
        counts = []
        for model in MLP(16, 24, 8), nn.Sequential(nn.Linear(16, 24), nn.GELU(), nn.Linear(24, 8)):
            x = torch.ones(5, 16).to(any_device, torch.float16)
            with FlopCounterMode(display=False) as counter:
                model.to(x)(x).sum().backward()
                with torch.no_grad():
                    model(x)
            counts.append(counter.get_total_flops())
        assert counts[0] == counts[1]

    @pytest.mark.parametrize("layout", [torch.strided, torch.jagged])
    @pytest.mark.filterwarnings("ignore:The PyTorch API of nested")
    def test_nested_tensors(self, any_device, layout):
        x, weight, bias = operands(8, 16, 8, any_device)
        y = ours(torch.nested.nested_tensor([x[:3], x[3:]], layout=layout), weight, bias)
        assert relative_error(torch.cat(y.unbind()), theirs(x, weight, bias).double()) < 0.002


class TestModules:
    def test_autocast_matches_nn_linear(self, device, dtype):
        def run(layer, *tensors):
            with torch.autocast(tensors[0].device.type, dtype):
                return layer(*tensors)

        tensors = operands(24, 40, 72, device, torch.float32)
        compare(partial(run, ours), partial(run, theirs), tensors)

    def test_the_state_is_that_of_nn_linear(self, any_device):
        plain = nn.Linear(16, 8, device=any_device, dtype=torch.float16)
        layer = Linear(16, 8, True, any_device, torch.float16, activation="relu")
        layer.load_state_dict(plain.state_dict())
        plain.load_state_dict(layer.state_dict())
        file = io.BytesIO()
        torch.save(layer, file)
        file.seek(0)
        x = torch.randn(4, 16).to(plain.weight)
        for each in layer, copy.deepcopy(layer), torch.load(file, weights_only=False):
            torch.testing.assert_close(each(x), plain(x).relu())

    @pytest.mark.parametrize("precision", ["full", "fp8"])
    def test_meta_tensors(self, precision):
        mlp = MLP(8, 16, 4, device="meta", dtype=torch.float16, precision=precision)
        y = mlp(torch.empty(2, 3, 8, device="meta", dtype=torch.float16))
        y.sum().backward()
        assert (y.shape, y.is_meta, mlp.fc1.weight.grad.shape) == ((2, 3, 4), True, (16, 8))

    def test_an_adapter_on_an_mlp_comes_before_the_activation(self):
        mlp, x = MLP(8, 16), torch.randn(3, 8)
        mlp.fc1.register_forward_hook(lambda module, inputs, y: y + 1)
        expected = mlp.fc2(stock(x, mlp.fc1.weight, mlp.fc1.bias + 1, "gelu"))
        torch.testing.assert_close(mlp(x), expected)
