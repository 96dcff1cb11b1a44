"""Every Python block in the manual runs, and every link in it leads somewhere."""

import re
import subprocess
import sys
from pathlib import Path

import pytest

from tests.support import run_page

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/**/*.md"))]


def run(page, folder):
    command = [sys.executable, run_page.__file__, page]
    return subprocess.run(command, cwd=folder, capture_output=True, text=True, timeout=90)


@pytest.mark.parametrize("page", [*filter(run_page.blocks, PAGES)], ids=lambda page: page.name)
def test_the_page_runs(page, tmp_path):
    result = run(page, tmp_path)
    assert result.returncode == 0, result.stderr
    assert "was never awaited" not in result.stderr


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_its_links_lead_to_files(page):
    prose = re.sub(r"```.*?```|`[^`\n]*`", "", page.read_text(encoding="utf-8"), flags=re.DOTALL)
    targets = re.findall(r"\]\(([^)#:]+)[)#]", prose)
    assert [target for target in targets if not (page.parent / target).exists()] == []


def test_a_failing_block_is_reported_at_its_line(tmp_path):
    page = tmp_path / "page.md"
    page.write_text("```python\nimport asyncio\n```\n```python\nawait asyncio.sleep(0)\n1 / 0\n```")
    result = run(page, tmp_path)
    assert result.returncode == 1
    assert 'page.md", line 6' in result.stderr
