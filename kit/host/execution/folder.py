"""A run's folder: claiming it, keeping each finished case in it, and resuming from it."""

from __future__ import annotations

import json
import shutil
from collections.abc import Collection, Iterator
from contextlib import contextmanager, suppress
from datetime import datetime, timezone
from itertools import count
from pathlib import Path

from filelock import FileLock, Timeout

from kit.errors import InputError
from kit.fields import read_as
from kit.host.execution import inputs
from kit.host.report import read_run
from kit.host.report.migration import migrate
from kit.results import FORMAT, CaseResult, Status, to_json
from kit.textfiles import write_atomically

OUTPUTS = Path("outputs")
_MARK = ".kit-run"
_RECORD = "case.json"
_KEPT = "kept"
_REPORTS = ("results.json", "index.html", "junit.xml", "summary.md")


def case_folder(case_id: str) -> Path:
    """Return the case's folder within a run's. No name holds a '@', so ids stay distinct."""
    return Path("cases", case_id.replace("/", "@"))


def check_folder(out: Path | None, resume: bool | None, case_ids: Collection[str]) -> None:
    """Refuse a folder in which the run would overwrite or drop something.

    `resume` is None for a command that has no such option.
    """
    if out is None:
        if resume:
            raise InputError("--resume needs the folder of the earlier run.", "Give it with --out.")
        return
    try:
        if not out.exists() or not any(out.iterdir()):
            return
    except OSError as error:
        raise _unwritable(out, error) from None
    if not resume:
        other = "leave out --out" if resume is None else "continue with --resume"
        raise InputError(f"{out} is not empty.", f"Choose a new folder, or {other}.")
    if (out / "results.json").exists():
        read_run(out)  # refuses a later format
    if not (out / _MARK).exists() and not any(out.glob(f"cases/*/{_RECORD}")):
        raise InputError(f"{out} holds no run to resume.", "Choose a new folder with --out.")
    selected = {out / case_folder(case_id) / _RECORD for case_id in case_ids}
    for record in sorted(set(out.glob(f"cases/*/{_RECORD}")) - selected):
        raise InputError(
            f"{out} holds {record.parent.name.replace('@', '/', 1)}, which is not selected now.",
            "Resume with the same cases, or choose a new folder.",
        )


@contextmanager
def claimed(out: Path | None, resume: bool) -> Iterator[Path]:
    """Yield the run's folder, held for this run alone."""
    with locked(out, "cases") as folder:
        try:
            (folder / _MARK).touch(exist_ok=resume)
        except FileExistsError:
            raise _in_use(folder) from None
        except OSError as error:
            raise _unwritable(folder, error) from None
        for name in _REPORTS:  # if this run is killed, an earlier verdict must not stand for it
            (folder / name).unlink(missing_ok=True)
        yield folder


@contextmanager
def locked(out: Path | None, inner: str) -> Iterator[Path]:
    """Yield `out` or a new folder, locked through the folder `inner` in it."""
    try:
        folder = out or new_folder()
        (folder / inner).mkdir(parents=True, exist_ok=True)
        lock = FileLock(folder / inner / ".lock")
        lock.acquire(timeout=0)
    except Timeout:
        raise _in_use(folder) from None
    except OSError as error:
        raise _unwritable(out or OUTPUTS, error) from None
    try:
        yield folder
    finally:
        lock.release()


def new_folder() -> Path:
    OUTPUTS.mkdir(exist_ok=True)
    stamp = datetime.now(timezone.utc).strftime("%Y%m%d-%H%M%S")
    for number in count(1):
        folder = OUTPUTS / (stamp if number == 1 else f"{stamp}-{number}")
        try:
            folder.mkdir()
        except FileExistsError:
            continue
        break
    return folder


def _in_use(folder: Path) -> InputError:
    return InputError(f"{folder} is in use.", "Choose another folder with --out.")


def _unwritable(folder: Path, error: OSError) -> InputError:
    return InputError(f"Cannot write to {folder}: {error.strerror}.", "Choose a folder with --out.")


def clear_case(folder: Path, case_id: str, fingerprint: str) -> Path:
    """Empty the case's folder of all but what the same work has kept, and return where that is."""
    own = folder / case_folder(case_id)
    (own / _RECORD).unlink(missing_ok=True)
    same = False
    with suppress(OSError):
        same = _kept_for(own).read_bytes() == fingerprint.encode()
    # A run that was killed had no time to list its inputs.
    if same and (reads_the_same(folder, case_id) or not (own / inputs.FILE).exists()):
        for path in own.glob("*"):  # it may have been killed before it made its folder
            if path.name not in (_KEPT, inputs.FILE):
                _remove(path)
    else:
        _remove(_kept_for(own))
        shutil.rmtree(own, ignore_errors=True)
        with suppress(OSError):  # on a full disk the case still runs, and cannot be resumed
            write_atomically(_kept_for(own), [fingerprint])
    return own.resolve() / _KEPT


def drop_kept(folder: Path, case_id: str) -> None:
    own = folder / case_folder(case_id)
    _remove(_kept_for(own))
    _remove(own / _KEPT)


def _kept_for(own: Path) -> Path:
    """Return the file with a begun case's fingerprint. Its own folder may never be made."""
    return own.with_name(f".{own.name}.begun")


def _remove(path: Path) -> None:
    shutil.rmtree(path, ignore_errors=True)
    with suppress(OSError):
        path.unlink()


def keep_case(folder: Path, result: CaseResult, fingerprint: str) -> None:
    """Save the result for --resume. It comes last, and so vouches for the case's other files."""
    record = {"format": FORMAT, "fingerprint": fingerprint, "case": to_json(result)}
    write_atomically(folder / case_folder(result.id) / _RECORD, [json.dumps(record)])


def reads_the_same(folder: Path, case_id: str) -> bool:
    """Return whether the user's files and modules are as they were when this case ran."""
    return inputs.inputs_unchanged(folder / case_folder(case_id) / inputs.FILE)


def kept_case(folder: Path, case_id: str, fingerprint: str | None) -> CaseResult | None:
    """Return the earlier result, if the case finished, with this fingerprint if one is given."""
    try:
        record = json.loads((folder / case_folder(case_id) / _RECORD).read_bytes())
        if record["format"] != FORMAT or fingerprint not in (None, record["fingerprint"]):
            return None
        result = migrate(read_as(CaseResult, record["case"], "case"), record["case"])
    except (OSError, ValueError, KeyError, TypeError):
        return None
    if fingerprint and not reads_the_same(folder, case_id):
        return None
    if result.crash and (folder / case_folder(case_id) / _KEPT).exists():
        return None  # whatever has failed so far, it can go on
    whole = all(name and (folder / name).is_file() for name in (result.report, result.notebook))
    return result if whole and result.status not in (Status.ERROR, Status.SKIPPED) else None
