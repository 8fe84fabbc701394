from typing import Any

from benchmarks.pages import machine, table

METHOD = """\
## Encrypted gates

```sh
python3.11 -m venv concrete   # for the CPU's peer, which needs NumPy 1
concrete/bin/pip install concrete-python==2.11.0 torch==2.13.0 'setuptools<81'
.venv/bin/python -m benchmarks.fhe --concrete-python concrete/bin/python
```

Times are for a whole `Evaluator.nand` call: Python, the linear combination, the blind rotation and
the key switch. The first call's results are decrypted and checked, and the median of at least five
more is shown. A shared CPU's speed drifts by a third and more, so compare only figures that were
timed alternately: the rows of one column, and Concrete with Inspan, on batches of 64. Concrete
chooses its own parameters, for a failure probability of 2⁻⁶⁴.

The floor counts the FFTs and the pointwise products of the blind rotation, and one read of the key.
A GPU's large batches are transformed without the tensor cores that set its ceiling, and a small
batch is bound by the latency of the CMUXes, which must follow each other.
"""
STATED = """\
TFHE-rs does not install as a Python package, so it is no part of this run, and no command here
repeats its figures. Timed apart on an H100, by a small driver with batches of 8,448, the CUDA
kernels of its version 1.7 gave 11,600 bootstraps a second and 7.0 ms for one at these default
parameters, on their 64-bit torus. Its best-tuned kernel, whose 4-bit bootstrap does more than a
gate, gave 42,600 a second and 4.4 ms. Its multi-bit kernel gave 24,100 a second and 0.95 ms.
"""


def section(records: list[dict[str, Any]]) -> str:
    return "\n".join([METHOD, *map(_device, records)])


def _device(record: dict[str, Any]) -> str:
    sets, on_gpu = record["sets"], bool(record["host"])
    header = ["Operands on" if on_gpu else "Cores", "Batch"]
    for each in sets:
        header += [f"{each['parameters']}, ms", "floor, ms", "gates a second"]
    rows = []
    for cases in zip(*(each["batches"] for each in sets), strict=True):
        rows.append([cases[0]["where"], f"{cases[0]['gates']:,}"])
        for case in cases:
            rows[-1] += [
                f"{1000 * case['seconds']:,.2f}",
                f"{1000 * case['floor_seconds']:,.2f}",
                f"{case['gates'] / case['seconds']:,.0f}",
            ]
    notes = [
        f"- {each['parameters']}: `keygen` takes {each['keygen_seconds']:.2f} s, and a cloud key's "
        f"file has {each['cloud_key_bytes'] / 1e6:.1f} MB."
        for each in sets
    ]
    if duel := record.get("concrete"):
        theirs, ours = 1000 * duel["peer_seconds"], 1000 * duel["seconds"]
        notes.append(
            f"- On one core, Concrete {duel['version']} takes {theirs:.2f} ms a gate, and Inspan "
            f"{ours:.2f} ms: **{theirs / ours:.2f}×** as fast."
        )
    title = f"### On {'a GPU' if on_gpu else 'the CPU'}\n"
    return "\n".join([title, machine(record), table(header, rows), *notes, "", *[STATED] * on_gpu])
