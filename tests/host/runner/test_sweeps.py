"""A sweep's rows: their verdicts, and how it is divided and resumed."""

import re
import shlex
import shutil

import pytest

from kit.errors import InputError
from kit.host.execution.folder import clear_case
from kit.host.execution.verdict import Ending, judge
from kit.host.planning.catalog import load_catalog
from kit.host.planning.known import KnownEntry
from kit.host.planning.options import Selection, Settings, Strictness
from kit.host.planning.plan import plan_run
from kit.host.report import merge_runs
from kit.records import Records
from kit.results import Architecture, Check, Finding, Status
from tests.host.runner.project import CLOSE, PASS
from tests.host.runner.sweep import PARAMETERS, ROWS

FAILED, ERROR, _, KNOWN, PASSED, SKIPPED = Status
ENTRY = KnownEntry(
    id="mask",
    title="No mask",
    cause="Planted.",
    workloads=["sweep"],
    devices=["*"],
    check=["cache", "padding"],
    packages={"transformers": ["5.0"]},
    where=["a: *", "b: *"],
    expect={"measured": [1.0, 9.0]},
)
TOML = """
[[known]]
id = "mask"
title = "No mask"
cause = "Planted."
workloads = ["sweep"]
devices = ["*"]
check = ["cache", "padding"]
packages = { torch = ["9.0"] }
where = ["d: *", "e: *"]
expect = { measured = [1, 9] }
"""


def row(name, **errors):
    checks = [
        Check(check, FAILED, findings=[Finding(f"{name}: logits", size, 1)])
        if size
        else Check(check, PASSED)
        for check, size in errors.items()
    ]
    return Architecture(name, checks=checks)


def verdict_of(*rows, **options):
    """With a notebook that sums up nothing: its own `cache` passes."""
    evidence = Records(checks=[Check("cache", PASSED)], architectures=list(rows), closed=True)
    return judge(evidence, Ending(), device="cpu", entries=[ENTRY], **options)


def statuses(result):
    return {r.model_type: [cell.status for cell in r.checks] for r in result.architectures}


def test_one_entry_explains_cells_of_several_rows_and_checks():
    rows = row("a", cache=5, padding=0), row("b", cache=0, padding=5)
    verdict = verdict_of(*rows)
    assert statuses(verdict) == {"a": [KNOWN, PASSED], "b": [PASSED, KNOWN]}
    assert (verdict.status, verdict.reason) == (KNOWN, "cache, padding: No mask")
    assert not verdict.warnings
    strict = verdict_of(*rows, strictness=Strictness.STRICT)
    assert (strict.status, statuses(strict)["a"]) == (FAILED, [FAILED, PASSED])
    assert strict.architectures[0].checks[0].findings[0].known == strict.known[0].id == "mask"


@pytest.mark.parametrize("beyond", [row("c", cache=5), row("b", cache=50), row("b", loss=5)])
def test_it_explains_no_other_row_size_or_check(beyond):
    verdict = verdict_of(row("a", cache=5), beyond)
    assert statuses(verdict) == {"a": [KNOWN], beyond.model_type: [FAILED]}
    assert verdict.status is FAILED


def test_only_a_named_row_that_passed_is_news():
    assert not verdict_of(row("c", cache=0)).warnings
    skipped = Architecture("b", checks=[Check("cache", SKIPPED)])
    assert not verdict_of(Architecture("a", unbuilt="No."), skipped).warnings
    [warning] = verdict_of(row("a", cache=5), row("b", cache=0), row("c", cache=0)).warnings
    assert warning.startswith("cache passed for b, though the known fault mask was expected.")


def test_a_cell_is_held_to_the_rules_of_a_check():
    for cell in (Check("cache", KNOWN), Check("cache", PASSED, 2, 1)):
        assert verdict_of(Architecture("c", checks=[cell])).status is FAILED
    skipped = Architecture("c", checks=[Check("cache", SKIPPED, detail="No way.")])
    assert verdict_of(skipped).status is PASSED
    verdict = verdict_of(skipped, strictness=Strictness.NO_SKIPS)
    assert (verdict.status, statuses(verdict)) == (ERROR, {"c": [ERROR]})
    assert verdict.reason == "cache: c: Not judged, under --no-skips: No way."


@pytest.fixture
def sweep(project):
    errors = "ERRORS = {'a': 0, 'b': 5, 'c': None, 'd': 5}"
    project.add("sweep", errors, ROWS, PASS, CLOSE, parameters=PARAMETERS, row="divisible = true")
    (project.root / "constraints/known").mkdir(parents=True)
    (project.root / "constraints/known/library.toml").write_text(TOML)
    return project


def test_files_of_known_entries_share_no_id(sweep):
    assert load_catalog(sweep.root).known["mask"].where == ["d: *", "e: *"]
    (sweep.root / "constraints/stacks.toml").write_text(TOML)
    with pytest.raises(InputError, match=r"library\.toml: two known entries have the id 'mask'"):
        load_catalog(sweep.root)


def test_each_shard_plans_its_own_part(sweep):
    def plan(shard, **parameters):
        selection = Selection(("sweep/cpu",), shard=shard)
        return plan_run(load_catalog(sweep.root), selection, Settings(parameters))

    second = plan((2, 3))
    [job] = second.jobs
    assert (job.case.id, job.parameters["part"]) == ("sweep~2of3/cpu@stock", "2/3")
    assert job.rerun == "kit run sweep/cpu@stock -p part=2/3"
    assert second.other_shards == {"sweep~1of3/cpu@stock": "1/3", "sweep~3of3/cpu@stock": "3/3"}
    for whole in (plan(None), plan((1, 1)), plan((1, 2), part="3/4")):
        assert [job.case.id for job in whole.jobs] == ["sweep/cpu@stock"]
    sweep.add("plain", row="divisible = true")
    with pytest.raises(InputError, match="has no parameter part"):
        plan_run(load_catalog(sweep.root), Selection(("plain/cpu",)), Settings())


def test_shards_merge_with_their_rows_and_scripts(sweep):
    folders = [sweep.root / "one", sweep.root / "two"]
    for index, folder in enumerate(folders, 1):
        assert sweep.call("sweep/cpu", "--shard", f"{index}/2")[0] == index - 1
        shutil.move(sweep.out, folder)
    assert merge_runs(folders[:1], sweep.root / "half").exit_code == 3
    first, second = merge_runs(folders, merged := sweep.root / "merged").cases
    assert statuses(first) == {"a": [PASSED, PASSED], "c": []}
    assert statuses(second) == {"b": [PASSED, FAILED], "d": [PASSED, KNOWN]}
    assert (merged / second.architectures[0].reproducers["cache"]).read_text() == "# shows b"
    assert shlex.split(second.rerun)[2:5] == ["sweep/cpu@stock", "-p", "part=2/2"]


def test_a_sweep_that_died_after_a_failure_goes_on(sweep, monkeypatch):
    def computed(*options):
        assert sweep.call("sweep/cpu", *options)[0] == 1
        return re.findall(r"computed (\w)", sweep.text(sweep.cases()["sweep"], "notebook"))

    monkeypatch.setenv("DIES_AT", "c")
    computed()
    assert sweep.cases()["sweep"]["crash"]
    monkeypatch.delenv("DIES_AT")
    assert computed("--resume") == ["c", "d"]
    assert len(sweep.cases()["sweep"]["architectures"]) == 4
    assert not list(sweep.out.glob("cases/*/kept*"))


def test_only_the_same_work_finds_what_was_kept(tmp_path):
    kept = clear_case(tmp_path, "a/cpu@stock", "one")
    kept.mkdir(parents=True)
    for folder in (kept, kept.parent):
        (folder / "file").touch()
    clear_case(tmp_path, "a/cpu@stock", "one")
    assert list(tmp_path.rglob("file")) == [kept / "file"]
    clear_case(tmp_path, "a/cpu@stock", "two")
    assert not kept.exists()
