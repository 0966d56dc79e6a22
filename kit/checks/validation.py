"""A notebook's ledger: the checks that it declared, their results, and the verdict."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from typing import Any, Protocol

from kit.checks.definitions import Definitions
from kit.checks.display import Table, check_table
from kit.errors import InputError, ValidationFailedError
from kit.records import write_record
from kit.results import Check, Scope, Status


class Described(Protocol):
    """An open device, or what a launcher's workers reported of theirs."""

    @property
    def name(self) -> str: ...

    @property
    def workarounds(self) -> list[str]: ...

    def describe(self) -> dict[str, str]: ...


class Validation:
    """A pass needs evidence: every declared check is recorded, and then `close` is called."""

    def __init__(
        self,
        device: Described,
        declared: Iterable[str],
        scope: Scope | None = None,
        parameters: Mapping[str, Any] | None = None,
    ) -> None:
        """`parameters` are those whose values the notebook filled in, for the report."""
        self.device = device
        self.declared = list(declared)
        self.results: dict[str, Check] = {}
        self._definitions = Definitions()
        write_record("declared", self.declared)
        write_record("device", device.describe())
        if scope:
            write_record("scope", scope)
        if parameters:
            write_record("parameters", dict(parameters))

    def record(self, *checks: Check) -> Table:
        """Keep the results, and return them as a table for the cell to show."""
        self._require_current()
        for check in checks:
            if check.name not in self.declared:
                raise InputError(
                    f"The check {check.name!r} was not declared.", "Name it in Validation(...)."
                )
            self.results[check.name] = check
            write_record("check", check)
        return check_table(checks)

    def summary(self) -> Table:
        self._require_current()
        return check_table(self.results.values(), self.device.workarounds)

    def close(self) -> None:
        """Write the closing record, then raise unless the checks passed."""
        self._require_current()
        write_record("closing")
        bad = (Status.FAILED, Status.ERROR)
        problems = [f"{c.name} {c.status}" for c in self.results.values() if c.status in bad]
        problems += [f"{name} never ran" for name in self.declared if name not in self.results]
        passed = sum(check.status is Status.PASSED for check in self.results.values())
        if problems or not passed:
            raise ValidationFailedError(f"{', '.join(problems) or 'Nothing was checked'}.")
        print(f"Passed: {passed} checks on {self.device.name}.")

    def _require_current(self) -> None:
        if changed := self._definitions.changed():
            raise InputError(
                f"{', '.join(changed)} changed after the checks were declared, so their results "
                "are out of date.",
                "Run the notebook again from the cell that you changed.",
            )
