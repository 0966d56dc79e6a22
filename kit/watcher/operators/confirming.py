"""Run a reproducer, to see that it shows its fault."""

from __future__ import annotations

import io
import multiprocessing
import os
import runpy
import signal
import socket
import sys
from collections.abc import Iterator
from contextlib import contextmanager, redirect_stdout, suppress
from pathlib import Path
from socketserver import ForkingMixIn, StreamRequestHandler, UnixStreamServer

import torch

from kit.records import RECORDS_VARIABLE
from kit.supervision import Supervised, private_folder
from kit.watcher.operators.keeping import SCRIPT, keep
from kit.watcher.operators.source import IS_WRONG

_SECONDS = 300
_servers: list[str] = []


def shows_fault(files: dict[str, bytes], in_this_process: bool) -> str:
    """Run a script, and return the line in which it reports the fault. A crash shows nothing."""
    with private_folder() as folder:
        keep(files, folder)
        run = _run_here if in_this_process else _run_forked if _servers else _run_apart
        return next((line for line in run(folder).splitlines() if line.startswith(IS_WRONG)), "")


@contextmanager
def sharing_imports() -> Iterator[None]:
    """Run scripts in forks of this process as it is now, with no device open. Forks may ask too.

    A sweep runs hundreds, and importing torch_xla takes ten times as long as most of them.
    """
    with private_folder() as folder, _Server(str(folder / "scripts"), _Script) as server:
        process = multiprocessing.get_context("fork").Process(target=server.serve_forever)
        process.start()
        _servers.append(str(folder / "scripts"))
        try:
            yield
        finally:
            _servers.pop()
            process.kill()
            process.join()


class _Server(ForkingMixIn, UnixStreamServer):
    pass


class _Script(StreamRequestHandler):
    def handle(self) -> None:
        signal.alarm(_SECONDS)
        torch.set_num_threads(1)  # OpenMP's threads do not survive a fork
        self.wfile.write(_run_here(Path(os.fsdecode(self.rfile.read()))).encode())


def _run_forked(folder: Path) -> str:
    with socket.socket(socket.AF_UNIX) as connection:
        connection.connect(_servers[-1])
        connection.sendall(bytes(folder))
        connection.shutdown(socket.SHUT_WR)
        with connection.makefile(encoding="utf-8") as answer:
            return answer.read()


def _run_apart(folder: Path) -> str:
    variables = {name: value for name, value in os.environ.items() if name != RECORDS_VARIABLE}
    with Supervised([sys.executable, SCRIPT], variables, folder, _SECONDS, folder) as process:
        process.wait()
    ended = process.stop()
    return ended.output if ended.returncode == 1 else ""


def _run_here(folder: Path) -> str:
    with redirect_stdout(io.StringIO()) as output, suppress(Exception):
        try:
            runpy.run_path(str(folder / SCRIPT))
        except SystemExit as ending:
            return output.getvalue() if ending.code else ""
    return ""
