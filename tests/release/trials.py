"""What must work with each extra alone, and what must say which extra it lacks."""

import json
import re
from typing import NamedTuple


class Trial(NamedTuple):
    command: str  # after `python`, in the sdist's folder
    prints: str  # a regular expression
    is_job: bool = False  # whether a launcher may start it
    status: int = 0


class Extra(NamedTuple):
    parts: set[str]  # the optional engines and back ends that it makes work
    trials: list[Trial]
    beside: tuple[str, ...] = ()  # what the docs tell users to install with it


def refusal(command, extra):
    advice = re.escape(f"pip install '.[{extra}]'")
    return Trial(command, rf"(?s)\Aerror: (?!.*Traceback).*{advice}", status=1)


def training(backend):
    command = f"examples/complex_training.py --steps 2 --backend {backend}"
    return Trial(command, rf"over {backend}, ranks: RANKS\n.*loss \d", is_job=True)


EXTRAS = {
    "": Extra(
        set(),
        [
            training("gloo"),
            refusal("examples/vqe.py", "quantum"),
            refusal("examples/private_ranking.py", "fhe"),
            refusal("examples/sealed_auction.py", "fhe"),
            refusal("examples/private_digits.py", "examples"),
            refusal("examples/quantum_classifier.py", "examples"),
            refusal("examples/noisy_vqe.py", "examples"),
            refusal("examples/faster_transformer.py", "examples"),
            refusal("examples/complex_training.py --backend mpi", "mpi"),
        ],
    ),
    "quantum": Extra(
        {"quantum"},
        [
            Trial(
                "examples/vqe.py examples/molecules/h2.xyz --compare",
                r"inspan.qubit on cpu +-1.13727017 .*\n *lightning.qubit +-1.13727017",
            )
        ],
    ),
    "fhe": Extra(
        {"fhe"},
        [
            Trial("examples/private_ranking.py 3 9", "largest is 9, at index 1"),
            Trial("examples/sealed_auction.py 3 9", "bidder 2 wins, and pays 3"),
        ],
    ),
    "examples": Extra(
        {"quantum", "fhe"},
        [
            Trial("examples/quantum_classifier.py --qubits 4 --epochs 5", r"(5\d|60) of 60 right"),
            Trial("examples/noisy_vqe.py --qubits 2 --steps 5", r"ground state +-2.23607"),
            Trial("examples/faster_transformer.py", "(?s)Fused 24 linear .*Largest difference: "),
        ],
    ),
    "mpi": Extra({"mpi"}, [training("mpi")], beside=("mpich",)),
    "ccl": Extra({"ccl"}, [training("ccl")]),
    "cuda": Extra({"cuda"}, []),
}

# By the extra that each needs: its folder in shims/, and a program that prints True.
SHIMS = {
    "": (
        "cublas_ops",
        "import torch, cublas_ops; x = torch.ones(1, 8).half();"
        "print(cublas_ops.cublas_half_matmul(x, x).item() == 8)",
    ),
    "fhe": (
        "nufhe",
        "import nufhe.operators_integer; c = nufhe.Context(); key, cloud = c.make_key_pair();"
        "x = c.encrypt(key, [0]); y = c.make_virtual_machine(cloud).gate_nand(x, x);"
        "print(*c.decrypt(key, y))",
    ),
}


def requirements(extra, url=None):
    inspan = f"inspan[{extra}]" if extra else "inspan"
    return [f"{inspan} @ {url}" if url else inspan, *EXTRAS[extra].beside]


def run_examples(environment, extra, folder, ranks):
    for trial in EXTRAS[extra].trials:
        result = environment.run(trial.command.split(), folder, ranks if trial.is_job else 1)
        report = f"{trial.command}\n{result.stdout}{result.stderr}"
        assert result.returncode == trial.status, report
        printed = result.stderr if trial.status else result.stdout
        assert re.search(trial.prints.replace("RANKS", str(ranks)), printed), report


def run_doctor(environment, extra, folder):
    parts = EXTRAS[extra].parts
    result = environment.run([environment.python.with_name("inspan"), "doctor", "--json"], folder)
    assert result.returncode == 0, result.stdout + result.stderr
    report = json.loads(result.stdout)
    working = {check["check"] for check in report["checks"] if check["status"] == "ok"}
    working |= {name for name in ("mpi", "ccl") if not report["backends"][name]}
    working |= {"cuda"} if report["versions"]["cuda-bindings"] else set()
    if report["versions"]["cuda"]:  # a CUDA build of torch brings the bindings
        parts = parts | {"cuda"}
    assert working == {"collectives", "linear", *parts}, result.stdout
