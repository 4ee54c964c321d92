import re
import runpy
import subprocess
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]
PAGES = [
    ROOT / "README.md",
    *sorted(ROOT.glob("docs/*.md")),
    *sorted(ROOT.glob("experiments/*.md")),
]


def examples(page):
    return re.findall(r"```python\n(.*?)```", page.read_text(encoding="utf-8"), re.S)


@pytest.mark.parametrize("page", [*filter(examples, PAGES)], ids=lambda page: page.name)
def test_the_examples_run(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    names = {}
    exec("\n".join(examples(page)), names)
    assert "rl" in names


def test_links_lead_to_files():
    for page in PAGES:
        for link in re.findall(r"\]\((?!http)([^)#]+)", page.read_text(encoding="utf-8")):
            assert (page.parent / link).exists(), f"{page.name} links to {link}"


def test_the_reference_is_current():
    script = runpy.run_path(ROOT / "scripts" / "reference.py")
    assert script["PAGE"].read_text("utf-8") == script["page"](), "run scripts/reference.py"


def test_every_repository_path_in_the_docs_is_tracked_by_git():
    listed = subprocess.run(["git", "ls-files"], cwd=ROOT, capture_output=True, text=True)
    if listed.returncode:
        pytest.skip("this is not a git checkout")
    files = {ROOT / name for name in listed.stdout.splitlines()}
    tracked = files | {parent for file in files for parent in file.parents}
    for page in [*PAGES, ROOT / "CHANGELOG.md"]:
        text = page.read_text(encoding="utf-8")
        names = re.findall(
            r"(?<![\w/.])(?:\.ci|conf|docs|experiments|scripts|src|tests)/[\w/.-]*\w", text
        )
        links = re.findall(r"\]\((?!http)([^)#]+)", text)
        paths = {ROOT / name for name in names} | {(page.parent / link).resolve() for link in links}
        assert not paths - tracked, f"{page.name} names untracked paths"
