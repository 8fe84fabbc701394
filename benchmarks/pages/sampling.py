from typing import Any

from benchmarks.pages import machine, table

METHOD = """\
## Noisy shots and classical shadows

```sh
.venv/bin/python -m benchmarks.sampling
```

The circuit has two layers, each of a `Rot` on every wire and a ring of CNOTs. The first rows
estimate an Ising energy from 1,000 shots in each of two bases, with a channel of strength 0.001 on
each wire of each gate. A time is the median of three whole calls on `inspan.qubit`, in complex128.

The shadow has 10,000 shots on 16 qubits, without noise. `default.qubit` is timed once, with a shot
vector of 20 shots a part, which is its quickest. All shots at once would take it over 20 GB.
"""
CHANNELS = {
    "Identity": "no noise",
    "DepolarizingChannel": "depolarizing noise",
    "AmplitudeDamping": "amplitude damping",
}


def section(records: list[dict[str, Any]]) -> str:
    unmeasured = [] if any(each["host"] for each in records) else ["No GPU has been timed.\n"]
    return "\n".join([METHOD, *map(_device, records), *unmeasured])


def _device(record: dict[str, Any]) -> str:
    ours = record["shadow_seconds"]
    rows = [
        [f"{record['qubits']} qubits, {CHANNELS[channel]}", f"{seconds:.3f}", "", ""]
        for channel, seconds in record["noisy_seconds"].items()
    ]
    peer = record.get("peer_shadow_seconds")
    rows.append(
        ["A shadow", f"{ours:.3f}", *([f"{peer:.1f}", f"{peer / ours:.0f}×"] if peer else ["", ""])]
    )
    return "\n".join(
        [machine(record), table(["", "Inspan, s", "`default.qubit`, s", "Speed-up"], rows)]
    )
