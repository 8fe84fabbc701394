import re
import subprocess
import sys
from pathlib import Path

import pytest

from benchmarks import floors
from benchmarks.overlap_trace import Trace
from benchmarks.pages import fhe, linear, models, scaling, training
from inspan.fhe import DEFAULT


def test_the_linear_page_shows_ratios_over_each_peer():
    def shape(name, eager):
        seconds = {"eager": eager, "fused": 1e-4, "matmul": 9e-5, "inspan": 2e-4, "fp8": 1e-4}
        seconds["floor"] = 7e-5
        errors = {"eager": 3e-4, "inspan": 2e-4, "fp8": 0.04}
        return {"name": name, "shape": [1, 2, 3], "seconds": seconds, "errors": errors}

    duel = {"gelu": {"eager": 3e-5, "inspan": 2e-5}}
    machine = {"device": "A card", "host": None, "date": "2026-01-01", "versions": {}}
    shapes = [shape("a", 2e-4), shape("b", 8e-4), shape("odd", 32e-4)]
    page = linear.section(machine | {"inference": shapes, "training": duel, "host_time": duel})
    assert (
        "| b | 1 × 2 × 3 | 800.0 | 100.0 | 90.0 | 200.0 | 70.0 | 4.00× | 0.50× | 2.0e-04 |" in page
    )
    assert "| geometric mean |  |  |  |  |  |  | **4.00×** | **0.50×** |" in page
    assert "| the same without odd |  |  |  |  |  |  | **2.00×** | **0.50×** |" in page
    assert "| b | 100.0 | 8.00× | 4.0e-02 |" in page
    assert page.count("| gelu | 30.0 | 20.0 | 1.50× |") == 2


def test_the_models_page_shows_whatever_was_measured():
    case = {"description": "A model", "differences": {"fuse": 2e-3}}
    case |= {"first_seconds": {"eager": 0.5, "fuse": 0.25}, "converting_seconds": {"fuse": 0.1}}
    timed = case | {"seconds": {"eager": 3e-3, "fuse": 2e-3}}
    compiled = timed | {"compiling_seconds": {"compile": 30}}
    compiled |= {"compiled_seconds": {"eager": 4e-3, "compile": 2e-3, "both": 1e-3}}
    product = {"shape": [1, 2, 3], "seconds": {"eager": 3e-5, "matmul": 1e-5, "inspan": 2e-5}}
    gated = {"shapes": [product | {"errors": {"inspan": 1e-3, "eager": 2e-3}}]}
    page = models.tables({"a": timed, "b": compiled, "late": case, "failed": {}, "gated": gated})
    assert "| a: A model | 3.00 ms | 1.50× | - | - | - | 2e-03 |" in page
    assert "| b: A model | 3.00 ms | 1.50× | - | 2.00× | 4.00× | 2e-03 |" in page
    assert "| b | 0.50 | 0.25 (0.10) | - | 30 |" in page
    assert "| 1 × 2 × 3 | 30.0 | 10.0 | 20.0 | 1.50× | 0.50× | 1.0e-03 | 2.0e-03 |" in page
    assert "| late" not in page


@pytest.mark.slow
def test_a_rehearsal_of_the_models_benchmark():
    command = sys.executable, "-m", "benchmarks.models", "--tiny", "--no-compile"
    only = "--only", "decode,bert_train,gated"
    root = Path(__file__).parents[1]
    result = subprocess.run([*command, *only], capture_output=True, text=True, cwd=root)
    assert result.returncode == 0, result.stderr
    assert re.search(r"\| decode: .* ms \| \S+× \| \S+× \| - \|", result.stdout)
    assert re.search(r"\| bert_train: .* ms \| \S+× \| - \|", result.stdout)
    assert "| 40 × 64 × 128 |" in result.stdout


def test_the_fhe_page_shows_rates_and_the_ratio_over_concrete():
    batches = [{"where": "1", "gates": 2000, "seconds": 0.5, "floor_seconds": 0.2}]
    sets = [{"parameters": "a", "batches": batches, "keygen_seconds": 1, "cloud_key_bytes": 2e6}]
    machine = {"device": "A chip", "host": None, "date": "2026-01-01", "versions": {}}
    duel = {"version": "9", "peer_seconds": 0.009, "seconds": 0.003}
    page = fhe.section([machine | {"sets": sets, "concrete": duel}])
    assert "| 1 | 2,000 | 500.00 | 200.00 | 4,000 |" in page
    assert "9.00 ms a gate, and Inspan 3.00 ms: **3.00×**" in page


def test_a_floor_is_the_longer_of_moving_and_computing():
    ceilings = floors.Ceilings(bytes_a_second=1e3, flops=1e5)
    assert floors.of_linear(1, 10, 20, ceilings) == 2 * (10 + 200 + 20) / 1e3
    assert floors.of_linear(1000, 1000, 1000, ceilings) == 2e9 / 1e5
    operations = 805 * (12 * 5 * 256 * 8 + 8 * 32 * 256)
    assert floors.of_gates(1000, DEFAULT, ceilings) == 1000 * operations / 1e5


def test_the_projection_adds_links_copies_and_calls_to_the_work():
    row = {"seconds": 0.1, "bytes": 3e9, "calls": 10}
    assert scaling.projected_seconds(row, 30e9) == pytest.approx(0.1 + 0.1 + 0.002 + 0.003)
    assert scaling.projected_seconds(row, 30e9, 0.06) == pytest.approx(0.1 + 0.04 + 0.002 + 0.003)
    assert scaling.projected_seconds(row, 30e9, 5) == pytest.approx(0.1 + 0.002 + 0.003)


def test_a_trace_hides_only_what_passes_cover_on_every_member():
    trace = Trace()
    trace.exchanges |= {0: [(0, 2), (4, 6)], 1: [(0, 8)]}
    trace.passes |= {0: [(1, 4.5), (7, 9)], 1: [(6, 9)]}
    assert (trace.hidden_seconds(), trace.hidden_share()) == (1.5, 0.25)


@pytest.mark.slow
def test_a_rehearsal_of_the_projection(tmp_path):
    """A circuit of one gate for each output stands in for AES."""
    gates = [f"2 1 {bit} {128 + bit} {256 + bit} {'XOR' if bit else 'AND'}" for bit in range(128)]
    circuit = tmp_path / "circuit.txt"
    circuit.write_text("\n".join(["128 384", "2 128 128", "1 128", "", *gates]))
    command = sys.executable, "-m", "benchmarks.scaling", "--project", "--tiny", "--repeats=1"
    only = [f"--only={name}" for name in ("jitted_jacobian", "large_sharded", "aes")]
    options = "--devices=cpu", f"--aes={circuit}", *only
    root = Path(__file__).parents[1]
    result = subprocess.run([*command, *options], capture_output=True, text=True, cwd=root)
    assert result.returncode == 0, result.stderr
    assert "| `jacobian` under `jit` on 18 qubits | 8 |" in result.stdout
    assert "| 2 AES blocks | 8 |" in result.stdout
    assert re.search(r"on 21 qubits, sharded \| 2 \|.*% hidden", result.stdout)
    assert not re.search(r"on 21 qubits, sharded \| 1 \|.*hidden", result.stdout)


def test_the_training_page_shows_each_way_over_the_peer():
    def step(peer):
        seconds = {"peer": peer, "jit": 1e-3, "qnode": 8e-3, "jax": 2e-3}
        first = {"peer": 3.0, "jit": 0.25}
        return {"name": "a", "qubits": 8, "seconds": seconds, "first_seconds": first}

    steps = [step(peer) | {"largest_difference": 1e-15} for peer in (2e-3, 8e-3)]
    machine = {"device": "A chip", "host": None, "date": "2026-01-01", "versions": {}}
    page = training.section([machine | {"steps": steps}])
    assert (
        "| 8.00 ms | 1.00 ms (8.0×) | 8.00 ms (1.0×) | 2.00 ms (4.0×) | 3.00 s | 0.25 s |" in page
    )
    assert "| **4.0×** | **0.5×** | **2.0×** |" in page
    assert "Not measured on a GPU" in page
