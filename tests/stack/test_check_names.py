"""The names that --allow accepts, and the words of a notebook's table."""

from kit import checks
from kit.checks import loading
from kit.checks.display import check_table
from kit.checks.judge import not_applicable, switched_off
from kit.devices import contract
from kit.results import CHECK_NAMES, Check, Status
from kit.workloads import opinfo
from kit.workloads.sweep import sweep


def test_every_declared_check_can_be_allowed():
    declared = {*contract.PROMISES, *checks.names()}
    for module in (loading, sweep, opinfo):
        lists = [names for key, names in vars(module).items() if key.endswith("CHECKS")]
        assert lists
        declared.update(*lists)
    assert declared - CHECK_NAMES == set()


def test_a_table_tells_the_three_kinds_of_skip_apart():
    skips = [Check("a", Status.SKIPPED), switched_off("b", ""), not_applicable("c", "")]
    assert [row[1] for row in check_table(skips).rows] == ["not judged", "off", "does not apply"]
