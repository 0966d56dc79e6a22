from tests.host.blame.shop import kit
from tests.host.runner.project import CLOSE, PASS

FIGURES = """\
missed = [{"where": "stale update", "measured": 1, "limit": 0}]
caught = {"name": "caught", "status": "failed", "detail": "1 of 2 caught.", "findings": missed}
write_record("check", caught)
write_record("check", {"name": "located", "status": "passed", "detail": "2 of 2 located."})"""


def test_the_figures_are_printed_and_a_miss_fails(project, monkeypatch):
    project.add("selftest", PASS, FIGURES, CLOSE)
    monkeypatch.chdir(project.root)
    monkeypatch.setenv("KIT_CACHE_DIR", str(project.root / "cache"))
    monkeypatch.delenv("GITHUB_STEP_SUMMARY", raising=False)
    finished = kit("selftest", "--python", project.python)
    assert finished.exit_code == 1
    assert finished.output.endswith("✗ 1 of 2 caught. Not: stale update.\n  ✓ 2 of 2 located.\n")
