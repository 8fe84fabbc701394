"""Runs the Python blocks of pages: python -m tests.code_blocks RESULTS.json PAGE.md...

Each page is one program, with its own names and folder. They share this process, since importing
torch and PennyLane takes longer than most of them do.
"""

import contextlib
import json
import re
import sys
import textwrap
import traceback
from pathlib import Path

import inspan.distributed as dist
from tests.fhe.circuits.netlists import adder

_BLOCK = re.compile(r"^ *```python\b.*\n((?s:.*?))^ *```$", re.MULTILINE)


def program_of(page):
    """All else is blanked, so that a traceback has the page's line numbers."""
    text, program = page.read_text(encoding="utf-8"), ""
    for block in _BLOCK.finditer(text):
        program += "\n" * (text.count("\n", 0, block.start(1)) - program.count("\n"))
        program += textwrap.dedent(block[1])
    return program


def error_of(page, folder):
    folder.mkdir()
    (folder / "adder64.txt").write_text(adder(64))  # in place of the published circuit
    try:
        with contextlib.chdir(folder):
            exec(compile(program_of(page), page, "exec"), {"__name__": "__main__"})
    except Exception:
        return traceback.format_exc()
    finally:
        if dist.is_initialized():
            dist.destroy_process_group()
    return None


if __name__ == "__main__":
    results, *pages = map(Path, sys.argv[1:])
    errors = {page.name: error_of(page, results.with_name(page.stem)) for page in pages}
    results.write_text(json.dumps(errors))
