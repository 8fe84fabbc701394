import json
import re
import subprocess
import sys
from importlib.util import find_spec
from pathlib import Path

import pytest

from benchmarks import report
from tests.code_blocks import program_of
from tests.distributed import jobs

ROOT = Path(__file__).parents[1]
PAGES = [*sorted(ROOT.glob("*.md")), *sorted(ROOT.glob("docs/*.md"))]
WITH_CODE = [page for page in PAGES if "```python" in page.read_text(encoding="utf-8")]


def test_the_benchmark_page_shows_the_stored_results():
    assert report.PAGE.read_text(encoding="utf-8") == report.render()
    assert report.SCALING_PAGE.read_text(encoding="utf-8") == report.render_scaling()


def anchors_of(page):
    headings = re.findall(r"(?m)^#+ (.*)", page.read_text(encoding="utf-8"))
    return {re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings}


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    links = re.findall(r"\]\((?!https:)([^)#]*)#?([^)]*)\)", page.read_text(encoding="utf-8"))
    for path, anchor in links:
        target = page.parent / path if path else page
        assert target.exists()
        assert not anchor or anchor in anchors_of(target), f"{path}#{anchor}"


@pytest.fixture(scope="module")
def errors(tmp_path_factory):
    results = tmp_path_factory.mktemp("pages") / "results.json"
    command = [sys.executable, "-m", "tests.code_blocks", results, *WITH_CODE]
    subprocess.run(command, cwd=ROOT, env=jobs.environment(), check=True)
    return json.loads(results.read_text())


@pytest.mark.parametrize("page", WITH_CODE, ids=lambda page: page.name)
@pytest.mark.slow
def test_code_blocks_run(page, errors):
    assert program_of(page).strip()
    assert errors[page.name] is None, errors[page.name]


@pytest.mark.slow
@pytest.mark.skipif(not find_spec("catalyst"), reason="Catalyst pins a JAX of its own")
def test_the_catalyst_program_runs(tmp_path):
    text = (ROOT / "docs" / "jit.md").read_text(encoding="utf-8")
    (program,) = re.findall(r"(?ms)^```py$(.*?)^```$", text)
    subprocess.run([sys.executable, "-c", program], cwd=tmp_path, check=True)
