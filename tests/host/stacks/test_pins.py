import random
from pathlib import Path

import pytest

from kit.errors import InputError
from kit.host.stacks.model import Sources
from kit.host.stacks.pins import MAX_DEPTH, MAX_REQUIREMENTS, read_pins
from kit.host.stacks.settings import load_settings
from kit.host.stacks.tools import uv

CONSTRAINTS = Path(__file__).parents[3] / "constraints"
HASHES = f" \\\n  --hash=sha256:{'ab' * 32} \\\n  --hash=sha256:{'cd' * 32}"
CLEAN = ["torch-xla==2.9.0", "torch==2.9.0+cpu", "ray[train]==2.61.0"]


@pytest.mark.parametrize("seed", range(40))
def test_a_file_as_people_save_it_reads_like_a_clean_one(tmp_path, seed):
    pick = random.Random(seed).choice
    lines = []
    for pin in CLEAN:
        name, version = pin.split("==")
        name = pick([str.upper, str.title, str])(name).replace("-", pick("-_."))
        end = pick(["", " ", "\t# né", HASHES])
        lines += [
            pick(["", "# pins", " \t"]),
            name + pick(["==", " == ", "\xa0=="]) + version + end,
        ]
    text = pick(["", "\ufeff"]) + "\n".join(lines).replace("\n", pick(["\n", "\r\n", "\r"]))
    (tmp_path / "pins").write_bytes(text.encode(pick(["utf-8", "utf-16-le", "utf-16-be"])))
    assert list(map(str, read_pins(tmp_path / "pins").requirements)) == CLEAN


def test_any_text_is_read_or_refused_with_its_place(tmp_path):
    parts = [*"a1=<@;[]/\\#.- \n\"'é", "==", "-r ", "-e ", "git+", "://", ".whl", "os_name", "~"]
    generator, refused = random.Random(0), 0
    for _ in range(1000):
        (tmp_path / "pins").write_text("".join(generator.choices(parts, k=6)), encoding="utf-8")
        try:
            read_pins(tmp_path / "pins")
        except InputError as error:
            assert "pins, line " in error.cause
            refused += 1
    assert 0 < refused < 1000


def test_includes_are_relative_to_their_file_and_freeze_output_is_understood(tmp_path):
    (tmp_path / "a b").mkdir()
    (tmp_path / "top").write_text("--requirement=a b/frozen")
    (tmp_path / "a b/limits").write_text("numpy<2; os_name == 'nt'")
    (tmp_path / "a b/frozen").write_text(
        "-c limits\n# Editable install with no version control (My_App==1)\n-e /my app\n"
        "-e git+file:///x@abc#egg=lib&subdirectory=src\nx @ file:///x-1-py3-none-any.whl#sha256=0"
    )
    pins = read_pins(tmp_path / "top")
    assert list(map(str, pins.constraints)) == ['numpy<2 ; os_name == "nt"']
    assert list(map(str, pins.requirements)) == [
        "my-app @ file:///my%20app",
        "lib @ git+file:///x@abc#subdirectory=src",
        "x @ file:///x-1-py3-none-any.whl",
    ]


@pytest.mark.parametrize(
    ("data", "cause"),
    [
        (b"a\ntorch 2.9", "line 2: 'torch 2.9' is not a requirement"),
        (b"a\nb\x81", "line 2: this is not UTF-8"),
        (b"-r pins", "includes itself"),
        (b"-r 0", "levels"),
        (b"a\n" * (MAX_REQUIREMENTS + 1), "more than"),
    ],
    ids=["syntax", "encoding", "cycle", "depth", "count"],
)
def test_a_bad_file_is_refused(tmp_path, data, cause):
    for level in range(MAX_DEPTH + 1):
        (tmp_path / str(level)).write_text(f"-r {level + 1}")
    (tmp_path / "pins").write_bytes(data)
    with pytest.raises(InputError, match=cause):
        read_pins(tmp_path / "pins")


@pytest.mark.parametrize("name", ["stock", "xla", "xla-2.5", "torch-tpu", "hpu", "npu"])
def test_a_shipped_lock_pins_all_that_is_wanted_and_names_no_index(name):
    wanted, lock = (read_pins(CONSTRAINTS / f"{name}.{kind}") for kind in ("in", "txt"))
    assert not lock.options
    assert all(pin.version and "+" not in pin.version for pin in lock.requirements)
    versions = {pin.name: pin.version for pin in lock.requirements}
    for pin in wanted.requirements + wanted.constraints:
        assert versions[pin.name] == (pin.version or versions[pin.name])
    assert "charset-normalizer" in versions  # reads the user's data
    assert ("torch" in versions) == (name not in ("hpu", "npu"))


@pytest.mark.slow("releases")
@pytest.mark.parametrize("name", ["stock", "xla", "xla-2.5"])
def test_a_shipped_lock_resolves_for_macos_on_arm(name, monkeypatch):
    monkeypatch.setenv("MACOSX_DEPLOYMENT_TARGET", "14.0")
    lock = CONSTRAINTS / f"{name}.txt"
    target = ["--python-platform", "aarch64-apple-darwin", "--python-version", "3.11"]
    command = ["pip", "compile", lock, *target, "--no-build", "--no-header", "--no-annotate"]
    resolved = uv(command, load_settings(Sources(), (), pip_links=False), "resolve", print).split()
    assert set(resolved) <= set(lock.read_text().split())
    assert {"torch", "torch-xla"} & {pin.partition("==")[0] for pin in resolved} == {"torch"}
