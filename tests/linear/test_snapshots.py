"""The fp8 snapshot: it is used, follows its weight, stays at one address, and is freed."""

import copy
import gc
import io
import weakref

import accelerate
import peft
import pytest
import safetensors.torch
import torch
from torch import nn

from inspan.linear import MLP, Linear, linear, snapshots
from inspan.linear.backends import select_backend
from tests.linear import providers
from tests.linear.oracle import operands, relative_error, stock


@pytest.fixture(autouse=True)
def inference(any_device):
    providers.skip_without_fp8(any_device)
    with torch.no_grad():
        yield


@pytest.fixture
def layer(any_device):
    return Linear(64, 40, device=any_device, dtype=torch.float16).quantize()


def negated_state(layer):
    return {name: -value for name, value in layer.state_dict().items()}


def assert_follows_its_weight(layer, run=None):
    x = torch.randn(9, 64).to(layer.weight)
    found = (layer if run is None else run)(x)
    assert torch.equal(found, linear(x, layer.weight.clone(), layer.bias, None, layer.precision))
    assert relative_error(found, stock(*(t.double() for t in (x, layer.weight, layer.bias)))) < 0.06


IN_PLACE = {
    "an operator": lambda layer: layer.weight.neg_(),
    "data": lambda layer: layer.weight.data.neg_(),
    "a row of data": lambda layer: layer.weight.data[3].neg_(),
    "a state dict's tensor": lambda layer: layer.state_dict()["weight"].data.mul_(2),
    "load_state_dict": lambda layer: layer.load_state_dict(negated_state(layer)),
}
CHANGES = IN_PLACE | {
    "a new parameter": lambda layer: setattr(layer, "weight", nn.Parameter(-layer.weight)),
    "new data": lambda layer: setattr(layer.weight, "data", -layer.weight.data),
    "assignment": lambda layer: layer.load_state_dict(negated_state(layer), assign=True),
    "dtype": lambda layer: layer.bfloat16(),
    "precision": lambda layer: setattr(layer, "precision", "full"),
}


def reloaded(layer):
    torch.save(layer, file := io.BytesIO())
    return torch.load(io.BytesIO(file.getvalue()), weights_only=False)


def from_safetensors(layer):
    state = safetensors.torch.load(safetensors.torch.save(layer.state_dict()))
    layer.load_state_dict(state, assign=True)
    return layer


@pytest.mark.parametrize("origin", [Linear.eval, Linear.share_memory, reloaded, from_safetensors])
@pytest.mark.parametrize("compiled", [False, True])
def test_a_weight_is_quantised_once_for_each_change(layer, monkeypatch, compile_, compiled, origin):
    device = layer.weight.device
    layer = origin(layer).to(device)
    backend, weights = select_backend(layer.weight.device, layer.weight.dtype), []

    def quantize(matrix, real=backend.quantize):
        weights.extend([matrix] * (len(matrix) == 40))
        return real(matrix)

    def forward(*arguments, real=backend.forward):
        assert arguments[-1] is not None, "no snapshot was passed"
        return real(*arguments)

    monkeypatch.setattr(backend, "quantize", quantize)
    monkeypatch.setattr(backend, "forward", forward)
    run, x = compile_(layer) if compiled else layer, torch.randn(9, 64).to(layer.weight)
    for changes in range(3):
        run(x), run(x)
        assert len(weights) == changes
        layer.weight.data.neg_()
    assert list(layer.state_dict()) == ["weight", "bias"]


@pytest.mark.parametrize("change", CHANGES)
@pytest.mark.parametrize("compiled", [False, True])
def test_it_is_never_stale(layer, compile_, compiled, change):
    for each in copy.deepcopy(layer), layer:
        run = compile_(each) if compiled else each
        assert_follows_its_weight(each, run)
        CHANGES[change](each)
        assert_follows_its_weight(each, run)


@pytest.mark.parametrize("change", IN_PLACE)
def test_nor_in_inference_mode(any_device, change):
    with torch.inference_mode():
        layer = Linear(64, 40, device=any_device, dtype=torch.float16).quantize()
        IN_PLACE[change](layer)
        assert_follows_its_weight(layer)


@pytest.mark.parametrize("any_device", ["cpu"])
@pytest.mark.parametrize("shared_first", [False, True])
def test_nor_in_memory_that_numpy_shares(shared_first):
    layer = Linear(64, 40, dtype=torch.float16)
    array = (layer if shared_first else layer.quantize()).weight.detach().numpy()
    assert_follows_its_weight(layer.quantize())
    array *= -1
    assert_follows_its_weight(layer)


def test_nor_after_training(layer):
    with torch.enable_grad():
        layer(torch.randn(9, 64).to(layer.weight)).sum().backward()
    torch.optim.SGD(layer.parameters(), lr=0.1, fused=True).step()
    assert_follows_its_weight(layer)


def test_weights_may_be_views_of_one_tensor(layer):
    flat, layers = torch.randn(2, 40, 64).to(layer.weight), [layer, copy.deepcopy(layer)]
    for each, weight in zip(layers, flat, strict=True):
        each.weight.data = weight
        each.quantize()
    flat.neg_()
    for each in layers:
        assert_follows_its_weight(each)


@pytest.mark.parametrize("compiled", [False, True])
def test_one_of_another_shape_is_ignored(any_device, compile_, compiled):
    x, weight, _ = operands(4, 32, 48, any_device)
    layer = Linear(32, 16, bias=False, device=any_device, dtype=x.dtype)
    layer.weight.data = weight[:16]
    layer.quantize()
    layer.weight.data = weight  # at the same address
    found = (compile_(layer) if compiled else layer)(x)
    assert torch.equal(found, linear(x, weight, precision="fp8"))


@pytest.mark.parametrize("safely", [False, True])
def test_lora_is_merged_and_unmerged(any_device, safely):
    mlp = MLP(64, 128, device=any_device, dtype=torch.float16).quantize()
    config = peft.LoraConfig(target_modules=["fc1", "fc2"], init_lora_weights=False)
    model = peft.get_peft_model(nn.Sequential(mlp), config)
    x = torch.randn(32, 64).to(any_device, torch.float16)
    wide = copy.deepcopy(model).double()
    for each in wide.modules():
        if isinstance(each, Linear):
            each.precision = "full"
    exact = wide(x.double())
    with wide.disable_adapter():
        assert relative_error(wide(x.double()), exact) > 0.3

    model.merge_adapter(safe_merge=safely)
    results = [model(x)]
    model.unmerge_adapter()
    results += [model(x), model.merge_and_unload(safe_merge=safely)(x)]
    assert max(relative_error(y, exact) for y in results) < 2**0.5 * 0.06


@pytest.mark.parametrize(
    "release",
    [
        CHANGES["a new parameter"],
        CHANGES["new data"],
        CHANGES["assignment"],
        CHANGES["dtype"],
        lambda layer: layer.to("meta"),
        lambda layer: accelerate.utils.set_module_tensor_to_device(layer, "weight", "meta"),
    ],
)
def test_it_is_freed_with_the_weight(layer, release):
    held = [weakref.ref(each) for each in snapshots.find(layer.weight)]
    held.append(weakref.ref(layer.weight.untyped_storage()))
    release(layer)
    gc.collect()
    assert [each() for each in held] == [None] * 3


def test_its_storage_can_be_emptied_and_filled_again(layer):
    storage, other = layer.weight.untyped_storage(), -layer.weight
    for _ in range(2):
        held = weakref.ref(snapshots.find(layer.quantize().weight).values)
        storage.resize_(0)
        assert held() is None
        storage.resize_(other.nbytes)
        layer.weight.data.copy_(other.mul_(2))
        assert_follows_its_weight(layer)


def test_an_offloaded_layer_still_computes(layer, tmp_path):
    x = torch.randn(9, 64).to(layer.weight)
    expected = layer(x)
    model = accelerate.disk_offload(nn.Sequential(layer), tmp_path, x.device)
    assert torch.equal(model.eval()(x), expected)
    assert layer.weight.is_meta


RENEWALS = {
    "quantize": Linear.quantize,
    "eval": Linear.eval,
    "to": lambda layer: layer.to(layer.weight),
    "load_state_dict": lambda layer: layer.load_state_dict(layer.state_dict()),
    "a merge": lambda layer: setattr(layer, "weight", layer.weight),
    "a call": lambda layer: layer(layer.weight.new_ones(64)),
}


@pytest.mark.parametrize("renewal", RENEWALS)
def test_it_is_renewed_in_place(layer, renewal):
    held = snapshots.find(layer.weight)
    layer.weight.data.mul_(-2)
    RENEWALS[renewal](layer)
    values = held.values.view(torch.float8_e4m3fn).double()[:40]
    assert relative_error(values * held.scales[:40, None], layer.weight.double()) < 0.04


@pytest.mark.gpu
@pytest.mark.parametrize("any_device", [providers.GPU])
class TestCudaGraphs:
    def capture(self, layer, before=lambda: None):
        x, graph = torch.zeros(9, 64).to(layer.weight), torch.cuda.CUDAGraph()
        layer(x)
        with torch.cuda.graph(graph):
            before()
            y = layer(x)

        def replay(given):
            x.copy_(given)
            graph.replay()
            return y

        return replay

    @pytest.mark.parametrize("renewal", RENEWALS)
    def test_a_replay_sees_a_renewal(self, layer, renewal):
        replay = self.capture(layer)
        layer.weight.data.neg_()
        RENEWALS[renewal](layer)
        assert_follows_its_weight(layer, replay)

    def test_training_does_not_free_what_it_reads(self, layer):
        replay, held = self.capture(layer), weakref.ref(snapshots.find(layer.weight).values)
        with torch.enable_grad():
            layer(layer.weight.new_ones(64))
        assert held() is not None
        assert_follows_its_weight(layer, replay)

    def test_a_graph_may_change_the_weight_first(self, layer):
        replay = self.capture(layer, layer.weight.data.neg_)
        for _ in range(2):
            assert_follows_its_weight(layer, replay)

    def test_those_of_inductor(self, layer):
        torch.compiler.reset()
        compiled = torch.compile(layer, fullgraph=True, mode="reduce-overhead")
        for change in IN_PLACE.values():
            for _ in range(3):  # a warm-up, the capture and a replay
                assert_follows_its_weight(layer, compiled)
            change(layer)
        assert_follows_its_weight(layer, compiled)
