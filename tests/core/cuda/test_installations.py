"""Other versions of CUDA's parts than those installed here, and other cards."""

import json
import sys
from types import SimpleNamespace
from unittest.mock import Mock

import cuda.bindings
import pytest
import torch
from cuda.bindings import nvrtc as nvrtc_bindings
from typer.testing import CliRunner

import inspan
from inspan import fhe
from inspan.cli import app, checks
from inspan.core.cuda import driver, launch, nvrtc
from inspan.core.cuda.launch import Kernel
from inspan.fhe.backends import select_backend as fhe_backend
from inspan.linear.backends import select_backend as linear_backend
from inspan.linear.backends.cuda import padding
from inspan.linear.backends.cuda.gemm import cublaslt
from inspan.quantum.backends import select_backend as quantum_backend

GPU = torch.device("cuda:7")  # which no other test has left in a cache
ENGINES = {
    "quantum": lambda: quantum_backend(GPU, torch.complex64),
    "linear": lambda: linear_backend(GPU, torch.float16),
    "fhe": lambda: fhe_backend(GPU)(SimpleNamespace(parameters=fhe.DEFAULT), GPU),
}


@pytest.fixture
def install(monkeypatch):
    """Pretends to a GPU, a CUDA build of torch, and a version of the bindings."""
    card = SimpleNamespace(name="H100", major=9, minor=0, multi_processor_count=132)
    monkeypatch.setattr(torch.cuda, "init", lambda: None)
    monkeypatch.setattr(torch.cuda, "get_device_properties", lambda device: card)
    monkeypatch.setattr(driver, "bindings", driver.bindings.__wrapped__)

    def pretend(torchs, bindings):
        monkeypatch.setattr(torch.version, "cuda", torchs)
        monkeypatch.setattr(cuda.bindings, "__version__", bindings)
        if bindings is None:
            monkeypatch.setitem(sys.modules, "cuda.bindings", None)

    return pretend


def doctor(monkeypatch, check, *options):
    monkeypatch.setattr(sys.modules["inspan.cli.doctor"], "CHECKS", ["linear"])
    monkeypatch.setitem(checks.CHECKS, "linear", lambda pool: check())
    monkeypatch.setattr(
        "inspan.cli.ranks.backends_found", lambda: {"backends": {}, "leftovers": []}
    )
    result = CliRunner().invoke(
        app, ["doctor", "--devices", "cpu", *options], env={"COLUMNS": "60"}
    )
    assert result.exit_code == 1
    return result.stdout


@pytest.mark.parametrize("engine", ENGINES)
@pytest.mark.parametrize("torchs", ["12.6", "13.0"])
def test_each_engine_names_the_bindings_to_install(engine, torchs, install, monkeypatch):
    install(torchs, None)
    command = f'pip install "cuda-bindings=={torchs[:2]}.*"'
    with pytest.raises(inspan.MissingExtraError, match="not installed") as caught:
        ENGINES[engine]()
    assert str(caught.value).endswith(command)
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 0)
    assert command in doctor(monkeypatch, ENGINES[engine])


@pytest.mark.parametrize(("torchs", "bindings"), [("12.8", "13.0.3"), ("13.0", "12.9.4")])
def test_other_bindings_are_blamed_only_if_they_find_no_nvrtc(
    torchs, bindings, install, monkeypatch
):
    install(torchs, bindings)
    assert nvrtc.nvrtc_version() >= (12, 0)
    monkeypatch.setattr(nvrtc_bindings, "nvrtcVersion", Mock(side_effect=RuntimeError("dlopen")))
    with pytest.raises(inspan.DeviceError, match=f"{bindings}.*cuda-bindings=={torchs[:2]}"):
        nvrtc.nvrtc_version()


@pytest.mark.parametrize(
    ("torchs", "requirement"),
    [("12.6", "nvidia-cuda-nvrtc-cu12==12.*"), ("13.0", "nvidia-cuda-nvrtc==13.*")],
)
def test_the_doctor_names_the_nvrtc_to_install(torchs, requirement, install, monkeypatch):
    install(torchs, f"{torchs[:2]}.9.0")
    monkeypatch.setattr(nvrtc_bindings, "nvrtcVersion", Mock(side_effect=RuntimeError("dlopen")))
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 0)
    report = json.loads(doctor(monkeypatch, nvrtc.nvrtc_version, "--json"))
    assert report["versions"]["nvrtc"] is None
    assert report["checks"][0]["advice"].endswith(f'pip install "{requirement}"')


@pytest.mark.parametrize(
    ("supported", "message"),
    [((12, 8), r'uninstall nvidia-cuda-nvrtc, .*"nvidia-cuda-nvrtc-cu12==12'), ((13, 0), "^bad$")],
)
def test_only_an_nvrtc_of_a_later_major_version_is_blamed(supported, message, monkeypatch):
    monkeypatch.setattr(launch, "nvrtc_version", lambda: (13, 5))
    monkeypatch.setattr(launch, "driver_version", lambda: supported)
    monkeypatch.setattr(launch, "call", Mock(side_effect=inspan.DeviceError("bad")))
    with pytest.raises(inspan.DeviceError, match=message):
        launch._module(padding.SOURCE, Mock(architecture=90))


@pytest.fixture
def know_only(monkeypatch):
    def limit(*architectures):
        answer = nvrtc_bindings.nvrtcResult.NVRTC_SUCCESS, [*architectures]
        monkeypatch.setattr(nvrtc_bindings, "nvrtcGetSupportedArchs", lambda: answer)

    return limit


@pytest.mark.parametrize(("card", "first"), [(88, 80), (103, 100), (121, 120)])
def test_an_unknown_card_gets_the_machine_code_of_its_generation(card, first, know_only):
    know_only(75, 80, 86, 87, 89, 90, 100, 101, 120)  # as NVRTC 12.8 does
    assert nvrtc.compile_source(padding.SOURCE, card) == nvrtc.compile_source(padding.SOURCE, first)


@pytest.mark.parametrize(("card", "target"), [(110, b"sm_100"), (130, b"sm_120")])
def test_an_unknown_generation_gets_ptx(card, target, know_only):
    know_only(75, 80, 86, 87, 89, 90, 100, 101, 120)
    code = nvrtc.compile_source(padding.SOURCE, card)
    assert b".target " + target + b"\n" in code
    assert code.endswith(b"\0")


@pytest.mark.gpu
def test_the_driver_runs_that_ptx(know_only, tmp_path):
    if torch.cuda.get_device_capability() < (9, 0) or (
        nvrtc.nvrtc_version() > driver.driver_version()
    ):
        pytest.skip("needs a card after Ada, and a driver no older than NVRTC")
    know_only(75, 80)
    (tmp_path / "mark.cu").write_text('extern "C" __global__ void mark(int *n) { *n = 42; }')
    number = torch.zeros(1, dtype=torch.int32, device="cuda:0")
    Kernel(nvrtc.Source(tmp_path / "mark.cu"), "mark", number.device)(number, blocks=1, threads=1)
    assert number.item() == 42


@pytest.mark.parametrize(("status", "refuses"), [(7, True), (8, True), (13, False), (15, True)])
def test_a_product_that_the_card_lacks_is_only_refused(status, refuses, monkeypatch):
    library = SimpleNamespace(cublasLtGetStatusString=lambda status: b"why")
    monkeypatch.setattr(cublaslt, "_library", lambda: library)
    assert isinstance(cublaslt._error("Matmul", status), cublaslt.RefusedError) == refuses
