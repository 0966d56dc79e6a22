import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from kit.host.execution.verdict import Ending, judge
from kit.host.planning.catalog import load_catalog
from kit.host.planning.known import KnownEntry
from kit.host.planning.options import Strictness
from kit.records import Records, read_check
from kit.results import Check, Finding, Status, to_json

LENIENT, NO_SKIPS, STRICT = Strictness
ENTRY = KnownEntry(
    id="bias",
    title="Biased",
    cause="Planted.",
    workloads=["resnet"],
    devices=["xla-cpu"],
    check="a",
    packages={"torch-xla": ["2.9.0"]},
    parameters={"precision": "float32"},
    where="*.var",
    expect={"share": [0.0, 1.0]},
)
EXPLAINED = Finding("bn.var", evidence={"share": 0.5})
BEYOND = [
    Finding("bn.mean", evidence={"share": 0.5}),
    Finding("bn.var", evidence={"share": 2}),
    Finding("bn.var", evidence={"share": None}),
    Finding("bn.var", known="bias"),
]
CHECKS = st.builds(
    Check,
    name=st.sampled_from("ab"),
    status=st.sampled_from([Status.PASSED] * 4 + list(Status)),
    findings=st.lists(st.sampled_from([EXPLAINED] * 4 + BEYOND), max_size=2),
    applicable=st.booleans(),
).map(lambda check: read_check(to_json(check)))
ENDINGS = [Ending(), Ending("ValidationFailedError")] * 3 + [
    Ending("ValidationFailedError", cells_left=1),
    Ending("SystemExit", "0"),
    Ending("DeviceUnavailableError"),
    Ending(fault="Crashed."),
]


def verdict_of(*checks, **options):
    evidence = Records(checks=list(checks), closed=True)
    return judge(evidence, Ending(), device="cpu", entries=[ENTRY], **options)


@settings(derandomize=True, max_examples=500, deadline=None, database=None)
@given(
    st.builds(
        Records,
        declared=st.lists(st.sampled_from("ab"), max_size=1),
        checks=st.lists(CHECKS, max_size=3),
        device=st.sampled_from([{"name": "xla-cpu"}] * 4 + [{"name": "cpu"}, {}]),
        closed=st.sampled_from([True, True, False]),
    ),
    st.sampled_from(ENDINGS),
    st.sampled_from(Strictness),
)
def test_nothing_is_green_without_complete_evidence(evidence, ending, strictness):
    status = judge(
        evidence, ending, device="xla-cpu", entries=[ENTRY], strictness=strictness
    ).status
    wrong = [c for c in evidence.checks if c.status not in (Status.PASSED, Status.SKIPPED)]
    unexcused = [
        c for c in wrong if c.name != "a" or not c.findings or any(f in BEYOND for f in c.findings)
    ]
    if any(check.status is Status.FAILED for check in unexcused):
        assert status is Status.FAILED
    if status in (Status.PASSED, Status.KNOWN):
        assert evidence.closed and evidence.device == {"name": "xla-cpu"} and not unexcused
        assert set(evidence.declared) <= {check.name for check in evidence.checks}
        assert ending in ENDINGS[:2]
        assert (status is Status.KNOWN) == bool(wrong)
    assert strictness is not STRICT or status is not Status.KNOWN
    assert strictness is LENIENT or status not in (Status.SKIPPED, Status.UNVALIDATED)


def test_a_known_fault_hides_no_other():
    known = Check("a", Status.FAILED, where="bn.var", findings=[EXPLAINED])
    assert verdict_of(known).status is Status.KNOWN
    assert verdict_of(known, strictness=NO_SKIPS).status is Status.KNOWN
    assert verdict_of(known, strictness=STRICT).status is Status.FAILED
    both = verdict_of(Check("a", Status.FAILED, where="bn.var", findings=[EXPLAINED, BEYOND[0]]))
    assert (both.status, both.checks[0].where) == (Status.FAILED, "bn.mean")
    assert "bias was expected" in verdict_of(Check("a", Status.PASSED)).warnings[0]


def test_only_an_entry_that_says_so_explains_a_result_that_is_not_finite():
    def explained(**expect):
        entry = ENTRY.model_copy(update={"expect": expect})
        findings = Finding("bn.var", None, 4), Finding("bn.var", 9, 4), Finding("bn.var")
        return [entry.explains(finding) for finding in findings]

    assert explained(finite=[0, 0]) == [True, False, False]
    assert explained(measured=[4, float("inf")]) == [False, True, False]


def test_a_known_fault_beside_a_failure_of_the_kit_is_an_error():
    slip = Finding("aten.mm", exception="TypeError: x", detail="The kit raises.", unjudged=True)

    def status(finding, **options):
        check = Check("a", Status.FAILED, where=finding.where, findings=[finding, slip])
        return verdict_of(read_check(to_json(check)), **options).status

    assert status(EXPLAINED) is Status.ERROR
    assert status(BEYOND[0]) is status(EXPLAINED, strictness=STRICT) is Status.FAILED


def test_skips():
    moot = Check("c", Status.SKIPPED, applicable=False)
    assert verdict_of(moot).status is Status.SKIPPED
    assert verdict_of(moot, named=True).status is Status.UNVALIDATED
    assert verdict_of(moot, Check("d", Status.SKIPPED)).status is Status.UNVALIDATED
    broken = Ending("DeviceBrokenError", "It does not load.")
    assert judge(Records(), broken, device="card", required=False).status is Status.ERROR
    absent = Ending("DeviceUnavailableError", "No card.")
    assert judge(Records(), absent, device="hpu", required=False).status is Status.SKIPPED
    assert judge(Records(), absent, device="hpu", required=True).status is Status.ERROR


@pytest.mark.parametrize("strictness", [NO_SKIPS, STRICT])
def test_what_was_not_measured_can_be_made_an_error(strictness):
    passed, moot = Check("b", Status.PASSED), Check("c", Status.SKIPPED, applicable=False)
    assert verdict_of(passed, moot, strictness=strictness).status is Status.PASSED
    skipped, unvalidated = Check("c", Status.SKIPPED), Check("c", Status.UNVALIDATED)
    for checks in ([], [moot], [passed, skipped], [passed, unvalidated]):
        assert verdict_of(*checks).status is not Status.ERROR
        verdict = verdict_of(*checks, strictness=strictness)
        assert verdict.status is Status.ERROR
        assert strictness.value in " ".join([verdict.reason, *verdict.warnings])
    absent = Ending("DeviceUnavailableError", "No card.")
    verdict = judge(Records(), absent, device="hpu", required=False, strictness=strictness)
    assert verdict.status is Status.ERROR


@pytest.mark.parametrize("ending", [Ending("SystemExit", "0"), Ending(fault="Any words at all.")])
def test_a_crash_is_a_field_also_beside_a_failure(ending):
    failed = Check("b", Status.FAILED)
    verdict = judge(Records(checks=[failed], closed=True), ending, device="cpu")
    assert (verdict.status, [verdict.crash]) == (Status.FAILED, verdict.warnings)
    assert verdict_of(failed).crash is None
    assert verdict_of(Check("b", Status.ERROR)).crash is None


@pytest.mark.parametrize(
    ("version", "direct", "precision", "covered"),
    [
        ("2.9.0", [], "float32", True),
        ("2.9.0+cpu", [], "float32", True),
        ("2.9.0+git1a2b", [], "float32", False),
        ("2.9.0rc1", [], "float32", False),
        ("2.9.0", ["torch-xla"], "float32", False),
        ("2.9.0", [], "bf16", False),
    ],
)
def test_an_entry_covers_only_the_release(version, direct, precision, covered):
    packages, parameters = {"torch_xla": version}, {"precision": precision}
    assert ENTRY.covers("resnet", "xla-cpu", parameters, packages, direct) is covered


@pytest.mark.parametrize(("device", "excused"), [("xla-tpu", 2), ("xla-cpu", 1), ("cuda", 0)])
def test_accelerates_training_stage_is_excused_as_far_as_its_faults_reach(device, excused):
    known, packages = load_catalog().known.values(), {"accelerate": "1.16.0"}
    entries = [entry for entry in known if entry.covers("accelerate", device, {}, packages, ())]
    shuffled = "AssertionError: Did not obtain the same model on CPU or distributed training."
    refused = "ValueError: fp16 mixed precision is not supported on 'xla'."
    findings = [
        Finding("training_check", 1, 0, {"expected": 1.752539, "got": got}, exception=exception)
        for got, exception in [(1.757803, shuffled), (0, refused), (1.8, shuffled)]
    ]
    explained = [f for f in findings if any(entry.explains(f) for entry in entries)]
    assert explained == findings[:excused]
