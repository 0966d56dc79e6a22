"""Who holds a card, and the record of what each process did."""

import fcntl
import os
from pathlib import Path

_last_event = None
_lock = None
taken = False


def note(event):
    """A run of equal events is written once."""
    global _last_event
    folder = os.environ.get("STANDIN_FOLDER")
    if folder and event != _last_event:
        _last_event = event
        with open(Path(folder, f"{os.getpid()}.events"), "a") as file:
            file.write(f"{event}\n")


def count():
    return int(os.environ.get("STANDIN_CARDS", "2"))


def take():
    """A card serves one process, until that ends."""
    global taken
    if taken:
        return
    wanted = os.environ.get("HLS_MODULE_ID")
    cards = [card for card in range(count()) if wanted in (None, str(card))]
    if not any(map(_try_lock, cards)):
        raise RuntimeError("synStatus=8 [Device not found] Device acquire failed.")
    taken = True
    note("take card")


def _try_lock(card):
    global _lock
    if folder := os.environ.get("STANDIN_FOLDER"):
        _lock = os.open(Path(folder, f"card{card}.lock"), os.O_CREAT | os.O_RDWR)
        try:
            fcntl.flock(_lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            os.close(_lock)
            return False
    return True
