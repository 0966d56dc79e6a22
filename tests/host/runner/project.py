"""A throwaway project of small notebooks, and the real `kit` command run inside it."""

import json
import os
import subprocess
import sys
import time
from dataclasses import dataclass
from pathlib import Path

import nbformat
import psutil
import pytest
from typer.testing import CliRunner

from kit.host.cli import app

OPEN = """\
import os, signal, subprocess, sys, time
from kit.errors import *
from kit.records import write_record
write_record("device", {"name": device})
write_record("declared", ["sum"])
print("the first cell " + "ran")"""
PASS = 'write_record("check", {"name": "sum", "status": "passed", "measured": 0, "limit": 1})'
FAIL = 'write_record("check", {"name": "sum", "status": "failed", "measured": 2, "limit": 1})'
CLOSE = 'write_record("closing")'


def write_notebook(path, *cells, parameters='device = "cpu"'):
    node = nbformat.v4.new_notebook(cells=[nbformat.v4.new_code_cell(cell) for cell in cells])
    if parameters is not None:
        node.cells.insert(
            0, nbformat.v4.new_code_cell(parameters, metadata={"tags": ["parameters"]})
        )
    path.parent.mkdir(parents=True, exist_ok=True)
    nbformat.write(node, path)
    return path


def wait_for(condition, seconds=120):
    give_up = time.monotonic() + seconds
    while not condition():
        assert time.monotonic() < give_up, "waited in vain"
        time.sleep(0.05)


def is_gone(pid):
    try:
        return psutil.Process(pid).status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


@dataclass
class Project:
    root: Path
    python: Path

    @property
    def out(self):
        return self.root / "out {0} é"

    def add(self, name, *cells, parameters="", row=""):
        path = self.root / "notebooks" / f"{name}.ipynb"
        write_notebook(path, OPEN, *cells, parameters=f'device = "cpu"\n{parameters}')
        with open(path.with_name("catalog.toml"), "a") as catalog:
            catalog.write(f'[workloads.{name}]\nnotebook = "{name}.ipynb"\n{row}\n')

    def _order(self, arguments):
        command = ["run", *arguments, "--python", self.python, "--out", self.out]
        variables = {"KIT_CACHE_DIR": str(self.root / "cache"), "GITHUB_STEP_SUMMARY": ""}
        return [str(word) for word in command], variables

    def start(self, *arguments, env=None, prefix=()):
        command, variables = self._order(arguments)
        return subprocess.Popen(
            [*prefix, sys.executable, "-m", "kit", *command],
            cwd=self.root,
            env=os.environ | variables | (env or {}),
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            text=True,
        )

    def run(self, *arguments, env=None):
        process = self.start(*arguments, env=env)
        output = process.communicate(timeout=600)[0]
        return process.returncode, output

    def call(self, *arguments):
        """As `run`, but in this process, which saves three seconds of imports."""
        command, variables = self._order(arguments)
        with pytest.MonkeyPatch.context() as patch:
            patch.chdir(self.root)
            done = CliRunner().invoke(app, command, env=variables, catch_exceptions=False)
        return done.exit_code, done.output

    def cases(self):
        cases = json.loads((self.out / "results.json").read_text())["cases"]
        return {case["id"].partition("/")[0]: case for case in cases}

    def text(self, case, kind):
        return (self.out / case[kind]).read_text()
