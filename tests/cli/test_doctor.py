import json
import subprocess
import sys
from importlib import metadata
from types import SimpleNamespace

import pytest
from typer.testing import CliRunner

from inspan.cli import app, checks
from inspan.quantum.backends.cpu import CpuBackend


def doctor(*arguments):
    return CliRunner().invoke(app, ["doctor", *arguments], env={"COLUMNS": "200"})


def findings(result, check):
    return [each for each in json.loads(result.stdout)["checks"] if each["check"] == check]


def test_the_version():
    result = CliRunner().invoke(app, ["--version"])
    assert (result.exit_code, result.stdout) == (0, f"inspan {metadata.version('inspan')}\n")


def test_a_healthy_pool(devices):
    result = doctor("--json", "--devices", ",".join(devices))
    report = json.loads(result.stdout)
    assert (result.exit_code, report["ok"], report["pool"]) == (0, True, devices)
    assert all(0 < device["free_bytes"] <= device["total_bytes"] for device in report["devices"])
    for check in checks.CHECKS:
        assert {each["status"] for each in findings(result, check)} == {"ok"}
        assert findings(result, check)[-1]["devices"] == devices


def test_wrong_gradients_fail_the_check(monkeypatch):
    def undo_wrongly(*arguments, undo=CpuBackend.undo):
        undo(*arguments)
        arguments[-1].mul_(1.01)

    monkeypatch.setattr(CpuBackend, "undo", undo_wrongly)
    result = doctor("--devices", "cpu")
    assert result.exit_code == 1
    assert "wrong by" in result.stdout
    assert "To mend: Do not trust" in result.stdout


def test_a_crash_is_reported_as_text(monkeypatch):
    def crash(pool):
        raise ImportError("[/bold] :smile:")

    monkeypatch.setitem(checks.CHECKS, "quantum", crash)
    result = doctor("--devices", "cpu")
    assert result.exit_code == 1
    assert "ImportError: [/bold] :smile:" in result.stdout


@pytest.mark.parametrize("name", ["[red]", "cuda:99"])
def test_a_bad_device_is_a_finding(name):
    result = doctor("--json", "--devices", name)
    assert result.exit_code == 1
    assert name in findings(result, "devices")[0]["detail"]


@pytest.mark.slow
def test_a_missing_extra_is_skipped_with_advice():
    code = "import sys; sys.modules['pennylane'] = None; from inspan.cli import app; app()"
    command = [sys.executable, "-c", code, "doctor", "--json", "--devices", "cpu"]
    (finding,) = findings(subprocess.run(command, capture_output=True, check=True), "quantum")
    assert finding["status"] == "skipped"
    assert "pip install '.[quantum]'" in finding["advice"]


def test_a_jax_that_pennylane_cannot_use_is_named(monkeypatch):
    jax = pytest.importorskip("jax")
    for name in list(checks.CHECKS):
        monkeypatch.setitem(checks.CHECKS, name, lambda pool: 0.0)
    monkeypatch.setattr(jax, "core", SimpleNamespace(is_concrete=bool))
    assert not findings(doctor("--json"), "jax")
    monkeypatch.setattr(jax, "core", SimpleNamespace())
    result = doctor("--json")
    (finding,) = findings(result, "jax")
    assert (result.exit_code, finding["status"]) == (0, "skipped")
    assert "jax.core.is_concrete" in finding["detail"]
    assert "'jax<0.11'" in finding["advice"]
