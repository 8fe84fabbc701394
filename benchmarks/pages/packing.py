from typing import Any

from benchmarks.pages import machine, table

METHOD = """\
## Public keys and packing

```sh
.venv/bin/python -m benchmarks.packing
```

Times are for 10,000 `uint8`, which are 80,000 bits, as the median of five calls. A CPU unpacks only
128 of those bits. Encryption and decryption run on the host. The first `pack` also loads its key.
"""
ROWS = {
    "public_key_bytes": ("A public key's file, bytes", ",d"),
    "packed_bytes": ("The packed file, bytes", ",d"),
    "encrypt_seconds": ("`public.encrypt`, s", ".3f"),
    "first_pack_seconds": ("The first `pack`, s", ".2f"),
    "pack_seconds": ("`pack`, s", ".2f"),
    "decrypt_seconds": ("`secret.decrypt`, s", ".3f"),
    "unpacked_bits_a_second": ("`unpack`, bits a second", ",.0f"),
}


def section(records: list[dict[str, Any]]) -> str:
    unmeasured = [] if any(each["host"] for each in records) else ["No GPU has been timed.\n"]
    return "\n".join([METHOD, *map(_device, records), *unmeasured])


def _device(record: dict[str, Any]) -> str:
    sets = record["sets"]
    rows = [[name, *(format(s[key], form) for s in sets)] for key, (name, form) in ROWS.items()]
    return "\n".join([machine(record), table(["", *(s["parameters"] for s in sets)], rows)])
