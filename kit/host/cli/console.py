"""The terminal: results go to standard output; progress and errors to standard error."""

from __future__ import annotations

import shlex
import sys
import traceback

from rich.console import Console
from rich.text import Text

from kit.errors import KitError
from kit.host.secrets import HIDDEN, Secrets, is_secret

out = Console(markup=False, highlight=False, emoji=False, soft_wrap=True)
err = Console(markup=False, highlight=False, emoji=False, soft_wrap=True, stderr=True)


def safe(text: str) -> str:
    """With no secret, and nothing that a terminal would obey."""
    from kit.host.report.text import printable

    named = [dict([_assignment(word)[1:]]) for word in sys.argv[1:]]
    return printable(Secrets(named, sys.argv[1:]).hide(text))


def tell(message: str) -> None:
    err.print(safe(message), style="dim")


def complain(error: Exception) -> None:
    expected = isinstance(error, KitError)
    text = str(error) if expected else "".join(traceback.format_exception(error))
    err.print(Text.assemble(("Error: ", "bold red"), safe(text)))


def command_line() -> str:
    """As it was typed, without the values of secret parameters."""
    words = []
    for word in sys.argv[1:]:
        flag, name, value = _assignment(word)
        words.append(f"{flag}{name}={HIDDEN}" if is_secret(name.strip(), value) else word)
    return shlex.join(["kit", *words])


def _assignment(word: str) -> tuple[str, str, str]:
    flag = next((flag for flag in ("--parameter=", "-p") if word.startswith(flag)), "")
    name, _, value = word.removeprefix(flag).partition("=")
    return flag, name, value
