"""Starts a command behind an overlay, or else the guard. Arguments: the folder, and the command."""

from __future__ import annotations

import json
import os
import sys
from pathlib import Path


def main() -> None:
    sys.path.append(str(Path(__file__).parents[2]))
    from kit.isolation import foreign, guard, journal, overlay

    folder, command = Path(sys.argv[1]), sys.argv[2:]
    order, is_nested = json.loads((folder / "order.json").read_text()), bool(journal.current())
    if overlay.is_possible(folder, order["writable"]):
        os.environ[journal.VARIABLE] = str(folder)
        overlay.enter(folder, order["writable"], foreign.likely_folders(order["named"]))
    elif not is_nested and guard.is_possible():
        os.environ[journal.VARIABLE] = str(folder)
        guard.enter(order["writable"], order["takes_turns"])
    elif not (is_nested or order["optional"]):
        cause = (
            "This system allows neither an overlay nor a seccomp filter, so the kit cannot protect "
            "your files, and did not start your code."
        )
        journal.note("refused", cause, folder)
        sys.exit(1)
    for path in order["writable"]:
        journal.keep(path)
    journal.note("leader", os.getpgrp(), folder)
    os.execv(command[0], command)


if __name__ == "__main__":
    main()
