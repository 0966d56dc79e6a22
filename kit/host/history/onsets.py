"""The first night of each failure: what moved then, and the search that would find the cause."""

from __future__ import annotations

import shlex
from collections import defaultdict
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from functools import lru_cache

from kit.errors import InputError
from kit.host.blame.compare import Move
from kit.host.blame.recorded import Recorded
from kit.host.blame.suggestion import differing_parameters, has_two_ends
from kit.host.blame.symptoms import new_row_failure
from kit.host.history.episodes import Episode
from kit.host.history.nights import PINNED, CheckId, Night
from kit.host.report.divided import joined
from kit.host.report.folder import read_run, results_file
from kit.host.report.rows import selector
from kit.host.report.tables import LEADING_PACKAGES
from kit.wording.text import listing

_Sides = Callable[[Night], dict[str, Recorded]]


@dataclass(frozen=True)
class Onset:
    """Failures that began on one night, after the same changes."""

    episodes: list[Episode]
    night: Night
    good: Night | None
    moved: list[Move]
    remarks: list[str]
    bisect: str

    @property
    def is_open(self) -> bool:
        return self.episodes[0].fixed is None


def onsets(episodes: Iterable[Episode]) -> list[Onset]:
    """Group the episodes by their first night and its changes.

    Those that still fail come first, and the newest first among each.
    """
    groups: dict[object, list[Episode]] = defaultdict(list)
    for episode in sorted(episodes, key=lambda episode: episode.bad[0].night.number):
        first, good = episode.bad[0], episode.good
        cause = repr((_moves(episode), _remarks(episode)))
        groups[first.night, good and good.night, episode.fixed is None, cause].append(episode)
    sides = lru_cache(8)(_sides)
    found = [_onset(group, sides) for group in groups.values()]
    return sorted(found, key=lambda onset: (not onset.is_open, -onset.night.number))


def _onset(group: list[Episode], sides: _Sides) -> Onset:
    first, good = group[0].bad[0], group[0].good
    moved, remarks, command = _moves(group[0]), _remarks(group[0]), ""
    is_searchable = not (group[0].also_passed or _lies_within_the_night(group[0]))
    if is_searchable and any(move.package != "python" for move in moved):
        command = next(filter(None, (_bisect(episode, sides) for episode in group)), "")
        if not command and group[0].series.machine:
            remarks.append("These runs hold the case several times: give `kit bisect` their parts.")
        elif not command:
            remarks.append("The same fault was there before, so a search has no good end.")
    return Onset(group, first.night, good.night if good else None, moved, remarks, command)


def _is_chance(episode: Episode) -> bool:
    return episode.bad[0].unsteady.issuperset(episode.subjects)


def _lies_within_the_night(episode: Episode) -> bool:
    """Return whether the good side of a failing `matches-pinned` is that night's own pins."""
    good, bad = episode.good, episode.bad[0]
    is_no_end = not good or (
        good.on_its_pins and good.conditions.packages == bad.conditions.packages
    )
    return episode.subjects == [PINNED] and bool(bad.overridden) and is_no_end


def _moves(episode: Episode) -> list[Move]:
    good, bad = episode.good, episode.bad[0]
    if _is_chance(episode):
        return []
    if _lies_within_the_night(episode):
        return list(bad.overridden)
    if not good or not good.conditions.packages or not bad.conditions.packages:
        return []
    old, new = dict(good.conditions.packages), dict(bad.conditions.packages)
    names = [name for name in old | new if old.get(name) != new.get(name)]
    names.sort(key=lambda name: (name not in LEADING_PACKAGES, name))
    return [Move(name, old.get(name), new.get(name)) for name in names]


def _remarks(episode: Episode) -> list[str]:
    good, bad = episode.good, episode.bad[0]
    if _is_chance(episode):
        return ["Further runs of that night did not confirm it, so no package is blamed."]
    if _lies_within_the_night(episode):
        return ["These moved off that night's own pins. Its report has the `kit bisect` command."]
    if good is None:
        return ["No earlier run has it right, so it may be older. Add one to find the cause."]
    if not good.conditions.packages or not bad.conditions.packages:
        return ["One of the two nights has no packages on record."]
    old, new = dict(good.conditions.others), dict(bad.conditions.others)
    changed = sorted(name for name in old.keys() & new.keys() if old[name] != new[name])
    remarks = [f"Changed besides packages: {listing(changed, 6)}."] if changed else []
    if good.conditions.packages == bad.conditions.packages:
        advice = "" if changed else " Look at your own code and data, and at the machine."
        return [f"No package moved, so there is nothing to bisect.{advice}", *remarks]
    if episode.also_passed:
        night = episode.also_passed.night.label
        remarks.append(f"The same packages passed on {night}, so they may not be the cause.")
    return remarks


def _sides(night: Night) -> dict[str, Recorded]:
    run, folder = read_run(night.path), results_file(night.path).parent
    cases = joined(run.cases)
    ids = [case.id for case in cases]
    return {case.id: Recorded(run, folder, case) for case in cases if ids.count(case.id) == 1}


def _bisect(episode: Episode, sides: _Sides) -> str:
    assert episode.good
    nights = episode.good.night, episode.bad[0].night
    try:
        old, new = (sides(night)[episode.series.case] for night in nights)
        words, parameters = new.selection().words(), differing_parameters(old, new)
    except (KeyError, InputError):
        return ""
    words += ["--good", str(nights[0].path), "--bad", str(nights[1].path), *parameters]
    for subject in episode.subjects:
        if _has_two_ends(subject, old, new):
            words += ["-p", f"{selector(new.case)}={subject.row}"] if subject.row else []
            words += ["--check", subject.check] if subject.check else []
            return shlex.join(["kit", "bisect", *words])
    return ""


def _has_two_ends(subject: CheckId, old: Recorded, new: Recorded) -> bool:
    if subject.row:
        return bool(new_row_failure(old.case, new.case, subject.row, subject.check))
    return has_two_ends(old.case, new.case, subject.check or None)
