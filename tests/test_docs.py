import re
import subprocess
import sys
from pathlib import Path

import pytest

from benchmarks import report

ROOT = Path(__file__).parents[1]


def test_the_benchmark_page_shows_the_stored_results():
    assert report.PAGE.read_text(encoding="utf-8") == report.render()


@pytest.mark.parametrize(
    "page", [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))], ids=lambda p: p.name
)
def test_links_lead_somewhere(page):
    targets = re.findall(r"\]\((?!https:)([^)#]+)", page.read_text(encoding="utf-8"))
    assert [target for target in targets if not (page.parent / target).exists()] == []


def test_the_example_of_encrypted_gates_runs(tmp_path):
    page = (ROOT / "docs" / "fhe.md").read_text(encoding="utf-8")
    code = "".join(re.findall(r"```python\n(.*?)```", page, re.DOTALL))
    assert "keygen" in code
    subprocess.run([sys.executable, "-c", code], cwd=tmp_path, check=True)
