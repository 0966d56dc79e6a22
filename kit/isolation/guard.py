"""Where no overlay is allowed: a seccomp filter that asks a parent process before each write.

New files are allowed, and noted so that they can be removed. A change to an existing one ends the
command before it happens.
"""

from __future__ import annotations

import ctypes
import errno
import fcntl
import os
import platform
import select
import signal
import socket
import struct
import threading
from contextlib import suppress
from pathlib import Path
from typing import Any, NoReturn

from kit.isolation import journal
from kit.isolation.linux import call, is_below, works

# x86-64's calls: what each does, and which arguments give a path, as (folder's descriptor, name).
Place = tuple[int | None, int | None]
_CALLS: dict[int, tuple[Any, ...]] = {
    **dict.fromkeys([2, 85, 76], ("write", (None, 0))),  # open, creat, truncate
    257: ("write", (0, 1)),  # openat
    **dict.fromkeys([83, 133], ("make", (None, 0))),  # mkdir, mknod
    **dict.fromkeys([258, 259], ("make", (0, 1))),  # mkdirat, mknodat
    49: ("bind", (None, 1)),
    88: ("make", (None, 1)),  # symlink
    266: ("make", (1, 2)),  # symlinkat
    **dict.fromkeys([84, 87], ("delete", (None, 0))),  # rmdir, unlink
    263: ("delete", (0, 1)),  # unlinkat
    82: ("rename", (None, 0), (None, 1)),
    **dict.fromkeys([264, 316], ("rename", (0, 1), (2, 3))),  # renameat, renameat2
    86: ("link", (None, 0), (None, 1)),
    265: ("link", (0, 1), (2, 3)),  # linkat
    # Modes, owners, times and attributes.
    **dict.fromkeys([90, 92, 94, 132, 188, 189, 197, 198, 235], ("change", (None, 0))),
    **dict.fromkeys([91, 93, 190, 199], ("change", (0, None))),
    **dict.fromkeys([260, 261, 268, 280, 452, 463, 466], ("change", (0, 1))),
}
_OPEN_FLAGS = {2: 1, 257: 2}  # the argument; only opening for writing asks
_HIDDEN = (425, 437)  # io_uring_setup and openat2 would pass the filter. Callers do without them.
# Paths that mean another thing in each process, and their places in its folder under /proc.
_OWN = {"/dev/stdout": "fd/1", "/dev/stderr": "fd/2", "/dev/fd/": "fd/", "/proc/self/": ""}
_RECEIVE, _SEND = 0xC0502100, 0xC0182101
_SECCOMP, _NO_NEW_PRIVILEGES, _X86_64, _AT_FDCWD = 317, 38, 0xC000003E, -100


def is_possible() -> bool:
    def attempt() -> None:
        enter([])
        with suppress(FileExistsError):  # unless the parent cannot read its child's memory
            os.mkdir("/")

    return (platform.system(), platform.machine()) == ("Linux", "x86_64") and works(attempt)


def enter(writable: list[str], takes_turns: bool = False) -> None:
    """Return in a guarded child. This process answers its calls, and ends as the child does."""
    with suppress(OSError):
        if takes_turns:
            fcntl.flock(os.open(".", os.O_RDONLY), fcntl.LOCK_EX)
    ours, theirs = socket.socketpair()
    if not (child := os.fork()):
        os.setpgrp()  # a refusal ends the group
        listener = _install_filter()
        socket.send_fds(theirs, [b"."], [listener])
        os.close(listener)
        return
    theirs.close()
    (listener,) = socket.recv_fds(ours, 1, 1)[1]
    journal.note("mode", "guard")
    threading.Thread(target=_Guard(writable).serve, args=[listener], daemon=True).start()
    status = os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])
    if folder := journal.current():
        journal.remove_made(folder)  # before the next takes its turn
    _end_as(status)


def _end_as(status: int) -> NoReturn:
    if status < 0:
        with suppress(OSError):
            signal.signal(-status, signal.SIG_DFL)
        os.kill(os.getpid(), -status)
    os._exit(status)


def _install_filter() -> int:
    load, equals, has_bits, give = 0x20, 0x15, 0x45, 0x06
    allow, ask = (give, 0, 0, 0x7FFF0000), (give, 0, 0, 0x7FC00000)
    absent = give, 0, 0, 0x50000 | errno.ENOSYS
    writing = os.O_WRONLY | os.O_RDWR | os.O_CREAT | os.O_TRUNC
    program = [(load, 0, 0, 4), (equals, 1, 0, _X86_64), absent, (load, 0, 0, 0)]
    for number in [*_CALLS, *_HIDDEN]:
        block = [absent if number in _HIDDEN else ask]
        if number in _OPEN_FLAGS:
            flags = load, 0, 0, 16 + 8 * _OPEN_FLAGS[number]
            block = [flags, (has_bits, 0, 1, writing), ask, allow]
        program += [(equals, 0, len(block), number), *block]
    code = b"".join(struct.pack("HBBI", *instruction) for instruction in [*program, allow])
    buffer = ctypes.create_string_buffer(code)
    call("prctl", _NO_NEW_PRIVILEGES, 1, 0, 0, 0)
    header = struct.pack("HP", len(program) + 1, ctypes.addressof(buffer))
    return call("syscall", _SECCOMP, 1, 8, header)  # SET_MODE_FILTER, NEW_LISTENER


class _Guard:
    def __init__(self, writable: list[str]) -> None:
        self.writable = writable
        self.made: set[str] = set()

    def serve(self, listener: int) -> None:
        while select.select([listener], [], []):
            request = bytearray(80)
            with suppress(OSError):  # the caller has gone
                fcntl.ioctl(listener, _RECEIVE, request)
                key, process, _, number, _, _, *arguments = struct.unpack("QIIiIQ6Q", request)
                action, *places = _CALLS[number]
                try:
                    follows = action in ("write", "change")
                    if action == "bind":
                        action, arguments[1] = "make", _socket_name(process, arguments[1])
                    paths = [_path(process, arguments, place, follows) for place in places]
                    error = self._judge(process, action, paths)
                except (OSError, ValueError, OverflowError):
                    error = errno.EACCES
                # The last field lets the call go on.
                fcntl.ioctl(listener, _SEND, struct.pack("QqiI", key, 0, -error, not error))

    def _judge(self, process: int, action: str, paths: list[str]) -> int:
        """Return the call's error number, or 0."""
        if action == "write" and os.path.isdir(paths[0]):  # for a file with no name
            return 0
        for path in paths:
            if action != "make" and self._is_users(path):
                # Python does without its bytecode, and SQLite opens a database again to read it.
                if not ("/__pycache__/" in path or (action == "write" and _is_database(path))):
                    what = "replace" if action == "rename" and path != paths[0] else action
                    journal.refuse(
                        f"The kit stopped your code before it could {what} {path}, since this "
                        "system allows no overlay to take the change.",
                        process,
                    )
                return errno.EROFS
        source, target = paths[0], paths[-1]
        if action not in ("delete", "change") and os.path.isdir(os.path.dirname(target)):
            moves = action == "rename" and os.path.isdir(source)
            inner = list(map(str, Path(source).rglob("*"))) if moves else []
            for path in [target, *(target + p.removeprefix(source) for p in inner)]:
                if not (path in self.made or os.path.lexists(path) or self._is_free(path)):
                    self.made.add(path)
                    journal.note("made", path)
        return 0

    def _is_users(self, path: str) -> bool:
        is_file = os.path.islink(path) or os.path.isfile(path) or os.path.isdir(path)
        return is_file and path not in self.made and not self._is_free(path)

    def _is_free(self, path: str) -> bool:
        is_device = is_below(path, "/dev") and not is_below(path, "/dev/shm")
        return is_device or any(is_below(path, p) for p in ("/proc", "/sys", *self.writable))


def _path(process: int, arguments: list[int], place: Place, follows: bool) -> str:
    """Return the real path that a call names."""
    own, (folder, name) = f"/proc/{process}", place
    descriptor = _AT_FDCWD if folder is None else ctypes.c_int(arguments[folder]).value
    text = "" if name is None or not arguments[name] else _read_text(own, arguments[name])
    for alias, meaning in _OWN.items():
        if text.startswith(alias):
            text = os.path.join(own, meaning + text.removeprefix(alias))
    path = os.path.join(f"{own}/cwd" if descriptor == _AT_FDCWD else f"{own}/fd/{descriptor}", text)
    above, last = os.path.split(path.rstrip("/"))
    if follows or not text or last in ("", ".", ".."):
        return os.path.realpath(path)
    return os.path.join(os.path.realpath(above), last)


def _socket_name(process: int, address: int) -> int:
    """Return where the path is in a socket's address, or 0 if it has none."""
    family = _read_text(f"/proc/{process}", address)
    return address + 2 if family == chr(socket.AF_UNIX) else 0


def _is_database(path: str) -> bool:
    with open(path, "rb") as file:
        return file.read(15) == b"SQLite format 3"


def _read_text(process: str, address: int) -> str:
    with Path(process, "mem").open("rb", buffering=0) as memory:
        return os.fsdecode(os.pread(memory.fileno(), 4096, address).partition(b"\0")[0])
