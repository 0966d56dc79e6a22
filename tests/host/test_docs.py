"""The manual's links lead somewhere, and its commands run."""

import os
import re
import shlex
import subprocess
import sys
from pathlib import Path

import pytest
import typer
from markdown_it import MarkdownIt

from kit.host.cli import app
from kit.host.planning.catalog import load_catalog

ROOT = Path(__file__).parents[2]
README = ROOT / "README.md"
PAGES = [README, *sorted(ROOT.glob("docs/*.md"))]


def tokens(page):
    blocks = MarkdownIt().enable("table").parse(page.read_text())
    return [token for block in blocks for token in [block, *(block.children or [])]]


def anchors(page):
    found = tokens(page)
    titles = [found[n + 1].content for n, token in enumerate(found) if token.type == "heading_open"]
    return {re.sub(r"[^\w -]", "", title.lower()).replace(" ", "-") for title in titles}


def shell_blocks(page):
    return [token.content for token in tokens(page) if token.type == "fence" and token.info == "sh"]


def run_block(block, folder):
    path = f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"
    command, variables = ["sh", "-exc", block], os.environ | {"PATH": path}
    done = subprocess.run(command, cwd=folder, env=variables, stdout=subprocess.PIPE, text=True)
    print(done.stdout)
    done.check_returncode()
    return done.stdout


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    for token in tokens(page):
        link = token.attrs.get("href") or token.attrs.get("src")
        if link and "://" not in link:
            file, _, anchor = link.partition("#")
            target = page.parent / file if file else page
            assert target.exists(), link
            assert not anchor or anchor in anchors(target), link


def test_the_readme_links_every_page():
    assert [page.name for page in PAGES[1:] if f"docs/{page.name}" not in README.read_text()] == []


def test_every_kit_command_in_the_manual_parses():
    commands = typer.main.get_command(app).commands
    lines = "\n".join(block for page in PAGES for block in shell_blocks(page)).replace("\\\n", "")
    found = [shlex.split(line, comments=True) for line in re.findall(r"(?m)^kit (.*)", lines)]
    assert len(found) > 20
    for name, *arguments in found:
        commands[name].make_context(name, arguments)


def test_the_operator_grids_and_the_known_faults_name_each_other():
    grids = "".join(page.read_text() for page in ROOT.glob("docs/grids/opinfo-*.md"))
    cells = re.findall(r"\*\*: ([^|]+) ", grids)
    entries = load_catalog().known.values()
    own = {entry.id for entry in entries if "opinfo" in entry.workloads}
    assert {name for cell in cells for name in cell.split(", ")} == own


def test_the_readmes_make_targets_exist():
    targets = re.findall(r"(?m)^make ([\w-]+)", "\n".join(shell_blocks(README)))
    assert targets[:2] == ["run", "test"]
    subprocess.run(["make", "--dry-run", *targets], cwd=ROOT, check=True, capture_output=True)


@pytest.mark.e2e
def test_plain_papermill_and_nbconvert_as_the_manual_shows(tmp_path):
    blocks = shell_blocks(ROOT / "docs/own-workloads.md")
    [block] = [block for block in blocks if "papermill" in block]
    (tmp_path / "notebooks").symlink_to(ROOT / "notebooks")
    run_block(block, tmp_path)
    assert "Passed: 21 checks on cpu" in (tmp_path / "llama.html").read_text()


@pytest.mark.slow("models")
def test_the_readmes_kit_commands_run(tmp_path):
    blocks = [block for block in shell_blocks(README) if block.startswith("kit ")]
    assert blocks
    for block in blocks:
        run_block(block, tmp_path)


@pytest.mark.slow("bisect")
def test_the_tutorials_commands_print_what_it_shows(tmp_path):
    (tmp_path / "examples").symlink_to(ROOT / "examples")
    blocks = [token for token in tokens(ROOT / "docs/tutorial.md") if token.type == "fence"]
    assert [block.info for block in blocks] == ["sh", "text"] * 3
    for commands, shown in zip(blocks[::2], blocks[1::2], strict=True):
        printed = " ".join(run_block(commands.content, tmp_path).split())
        for line in shown.content.splitlines():
            assert " ".join(line.split()) in printed
    assert (tmp_path / "outputs/search/issue.md").is_file()
