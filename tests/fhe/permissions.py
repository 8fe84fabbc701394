"""A folder where modes count, even if the tests run as root, who may write to any file."""

import os
import tempfile
from contextlib import contextmanager
from pathlib import Path

_NOBODY = 65534


@contextmanager
def ordinary_users_folder():
    user = os.geteuid()
    os.seteuid(user or _NOBODY)
    try:
        with tempfile.TemporaryDirectory() as folder:
            yield Path(folder)
    finally:
        os.seteuid(user)
