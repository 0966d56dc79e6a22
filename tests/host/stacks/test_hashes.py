from dataclasses import replace

import pytest

from kit.errors import InputError
from kit.host import stacks
from kit.host.blame.recorded import pin_lines
from kit.host.blame.sides import laid_over
from kit.host.stacks.mixing import Mixer
from kit.host.stacks.pins import Pin, read_pins
from tests.host.stacks.world import digest, evaluate, project, wheel

WRONG = f"--hash=sha256:{'0' * 64}"
REFUSED = r"other==1\.0 matches none of its pin's hashes"


def hashed(packages):
    return {name for name, package in packages.items() if package.hashes}


def test_a_wrong_hash_is_refused_though_both_caches_hold_that_version(world):
    plain = world.build(requirements=world.file("plain.txt", "other==1.0"))
    right = world.build(requirements=world.file("right.txt", world.hashed("other", "1.0")))
    assert right.packages == plain.packages
    assert right.python != plain.python
    with pytest.raises(stacks.BuildError, match=REFUSED):
        world.build(requirements=world.file("wrong.txt", f"other==1.0 {WRONG}"))


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        (f"--require-hashes\na==1 {WRONG}\nb==1", "line 3: b==1 has no hash"),
        (f"a==1\n  {WRONG}", "line 2: a hash of no requirement"),
        ("a==1 --hash=sha256:abc", "line 1: 'sha256:abc' is not a whole"),
        (f"a==1 --hash=md5:{'0' * 32}", "is not a whole sha256"),
    ],
)
def test_a_hash_that_cannot_be_enforced_is_wrong_input(tmp_path, text, cause):
    (tmp_path / "pins").write_text(text)
    with pytest.raises(InputError, match=cause):
        read_pins(tmp_path / "pins")


def test_a_package_without_hashes_keeps_the_identity_that_caches_know(world):
    assert world.resolve().packages["other"].identity == "other==1.0"


@pytest.mark.slow
def test_a_hashed_pin_takes_the_build_that_its_hashes_are_of(world):
    cpu = wheel(world.root / "cpu", "torch", "2.9.0+cpu")
    sources = stacks.Sources(find_links=(str(cpu.parent),))

    def torch(line, *added):
        file = world.file("mine.txt", line)
        package = world.resolve(*added, requirements=file, sources=sources).packages["torch"]
        return package.version, bool(package.hashes)

    index = world.hashed("torch", "2.9.0")
    assert torch("torch==2.9.0") == ("2.9.0+cpu", False)
    assert torch(index) == torch(index, "other") == ("2.9.0", True)
    assert torch(f"torch==2.9.0 --hash={digest(cpu)}") == ("2.9.0+cpu", True)
    assert torch(index, "torch==2.9.0+cpu") == ("2.9.0+cpu", False)
    wheel(cpu.parent, "torch", "3.0+cpu")
    with pytest.raises(InputError, match=r"torch==3.0\+cpu matches none"):
        torch(f"torch==3.0 {WRONG}")


@pytest.mark.slow
def test_only_what_an_override_moves_loses_its_hashes(world):
    lines = [world.hashed(name, "1.0") for name in ("library", "tokens", "other")]
    mine = world.file("mine.txt", "\n".join(["--require-hashes", *lines]))
    resolution = world.resolve("other==1.0", requirements=mine, upgrade=("library",))
    assert hashed(resolution.packages) == {"other"}
    assert stacks.build(resolution, print).packages["tokens"] == "2.0"
    own = wheel(world.root, "other", "1.0", code="MINE = 1")
    assert evaluate(world.build(own, requirements=mine), "other", "MINE") == "1"


@pytest.mark.slow
def test_the_hashes_of_constraints_hold_while_their_version_is_installed(world):
    pins = world.file("pins.txt", f"other==1.0 {WRONG}")
    for added in ((), ("other==1.0",)):
        with pytest.raises(stacks.BuildError, match=REFUSED):
            world.build(*added, constraints=pins)
    assert world.build("other==2.0", constraints=pins).packages["other"] == "2.0"
    with pytest.raises(stacks.BuildError, match=REFUSED):
        world.build(requirements=world.file("mine.txt", "other\n-c pins.txt"))


@pytest.mark.slow
def test_a_file_is_checked_against_its_hash_and_a_folder_cannot_be(world):
    file = wheel(world.root, "mine", "1.0")
    assert world.build(f"{file} --hash={digest(file)}").packages["mine"] == "1.0"
    for text in (f"./{file.name} {WRONG}", f"./{file.name}\nmine==1.0 {WRONG}"):
        with pytest.raises(InputError, match=r"mine-1\.0.* matches none"):
            world.resolve(requirements=world.file("mine.txt", text))
    with pytest.raises(InputError, match="against a folder"):
        world.resolve(f"{project(world.root / 'source', 'mine', '1.0')} {WRONG}")


@pytest.mark.slow
def test_saved_wheels_match_their_hashes_and_install_offline(world, tmp_path):
    wrong = world.resolve(requirements=world.file("wrong.txt", f"other==1.0 {WRONG}"))
    with pytest.raises(stacks.BuildError, match=REFUSED):
        stacks.save_wheels(wrong, tmp_path / "saved", print)
    right = world.file("right.txt", world.hashed("other", "1.0"))
    stacks.save_wheels(world.resolve(requirements=right), tmp_path / "saved", print)
    sources = stacks.Sources(find_links=(str(tmp_path / "saved"),), offline=True)
    assert world.build(requirements=right, sources=sources).packages["other"] == "1.0"


@pytest.mark.slow
def test_the_trials_of_a_search_keep_the_hashes_of_both_ends(world):
    cpu = wheel(world.root / "cpu", "torch", "2.5.1+cpu")
    request = replace(world.request(), sources=stacks.Sources(find_links=(str(cpu.parent),)))
    ends = []
    for version in ("1.0", "2.0"):
        lines = [world.hashed(name, version) for name in ("library", "tokens", "other")]
        side = world.file("side.txt", "\n".join([*lines, world.hashed("torch", "2.5.1")]))
        ends.append(laid_over(request, read_pins(side), print))
    mixed = Mixer(*ends, print).mix({"library": Pin("library", "==2.0")})
    trial = world.file("trial.txt", "\n".join(pin_lines((), mixed)))
    packages = stacks.resolve(replace(request, requirements=trial), print).packages
    assert hashed(packages) == {"library", "tokens", "other", "torch"}
    assert packages["tokens"].hashes == ends[1].packages["tokens"].hashes
    assert packages["other"].hashes == ends[0].packages["other"].hashes
