import re
import subprocess
import sys
from pathlib import Path

import pytest

from benchmarks import report
from tests.fhe.circuits.listings import adder

ROOT = Path(__file__).parents[1]


def test_the_benchmark_page_shows_the_stored_results():
    assert report.PAGE.read_text(encoding="utf-8") == report.render()
    assert report.SCALING_PAGE.read_text(encoding="utf-8") == report.render_scaling()


@pytest.mark.parametrize(
    "page", [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))], ids=lambda p: p.name
)
def test_links_lead_somewhere(page):
    targets = re.findall(r"\]\((?!https:)([^)#]+)", page.read_text(encoding="utf-8"))
    assert [target for target in targets if not (page.parent / target).exists()] == []


def test_the_examples_of_encryption_run(tmp_path):
    (tmp_path / "adder64.txt").write_text(adder(64))
    names = "fhe.md", "fhe-integers.md", "fhe-circuits.md"
    page = "".join((ROOT / "docs" / name).read_text(encoding="utf-8") for name in names)
    code = "".join(re.findall(r"```python\n(.*?)```", page, re.DOTALL))
    assert "keygen" in code
    subprocess.run([sys.executable, "-c", code], cwd=tmp_path, check=True)
