"""Wrote the pickle beside it, with the source of release 0.1.0 first on `$PYTHONPATH`."""

import pickle
from pathlib import Path

import inspan

if __name__ == "__main__":
    errors = inspan.DeviceError, inspan.MissingExtraError, inspan.OutOfMemoryError
    content = {"pool": inspan.Pool("cpu,cpu"), "errors": [kind("why") for kind in errors]}
    Path(__file__).with_name("objects.pickle").write_bytes(pickle.dumps(content))
