"""The command `kit`. Commands import the runner when called, so that --help answers at once."""

from __future__ import annotations

import signal
import sys
from typing import Annotated

import typer

from kit import __version__
from kit.errors import InputError, KitError
from kit.host.cli import (
    authoring,
    blaming,
    doctor,
    environments,
    history,
    listing,
    running,
    selftest,
    watching,
)
from kit.host.cli.console import complain
from kit.host.cli.options import WithScriptArguments
from kit.host.cli.streams import outlast_readers
from kit.host.execution.stopping import stop_signals

EXAMPLES = """\b
Examples:
  kit run train.py -- --lr 3e-4    your own script, unchanged
  kit watch -- python train.py     the real job, to its end
  kit run                          four tiny models on the CPU and on torch_xla
  kit run bert/xla-cpu -p steps=20
  kit run llama/cpu --upgrade transformers
  kit bisect llama/cpu --good runs/monday --bad runs/tuesday
  kit doctor --device xla-cpu

\b
Exit codes: 0 passed; 1 a check failed; 2 wrong usage or input;
3 a case could not complete; 5 a case, or the whole run, was not validated; 130 interrupted.
"""

app = typer.Typer(
    epilog=EXAMPLES,
    add_completion=False,
    no_args_is_help=True,
    rich_markup_mode=None,
    pretty_exceptions_enable=False,
    context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 100},
)
app.command(cls=WithScriptArguments, epilog=running.EXAMPLES)(running.run)
app.command(epilog=watching.EXAMPLES, context_settings={"allow_interspersed_args": False})(
    watching.watch
)
app.command("list")(listing.list_catalog)
app.command()(doctor.doctor)
app.command()(environments.lock)
app.command(epilog=environments.BUILD_EXAMPLES)(environments.build)
app.command()(environments.clean)
app.command(epilog=authoring.LAB_EXAMPLES)(authoring.lab)
app.command()(authoring.init)
app.command()(running.report)
app.command(epilog=blaming.COMPARE_EXAMPLES)(blaming.compare)
app.command(cls=WithScriptArguments, epilog=blaming.BISECT_EXAMPLES)(blaming.bisect)
app.command(epilog=history.EXAMPLES)(history.history)
app.command()(selftest.selftest)


def _print_version(asked: bool) -> None:
    if asked:
        print(f"kit {__version__}")
        raise typer.Exit


@app.callback()
def _kit(
    version: Annotated[
        bool, typer.Option("--version", callback=_print_version, help="Show the version and exit.")
    ] = False,
) -> None:
    """Does this set of pinned packages train Hugging Face models correctly on this device?"""


def main() -> None:
    # nbformat imports jsonschema, which loads this if it can. That builds a parser for 2 s, to
    # check a format that no notebook has.
    sys.modules.setdefault("rfc3987_syntax", None)  # type: ignore[arg-type]
    for number in stop_signals():
        signal.signal(number, signal.default_int_handler)
    outlast_readers()
    try:
        app(prog_name="kit")
    except KitError as error:
        complain(error)
        sys.exit(2 if isinstance(error, InputError) else 3)
    except ModuleNotFoundError:  # the small install's, which kit.__main__ explains
        raise
    except Exception as error:  # Python's own status would be 1, which says that a check failed
        complain(error)
        sys.exit(3)
