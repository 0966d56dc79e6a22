"""Wrong names, indexes that refuse, PYTHONPATH, and files of the user's beside the kit's."""

import os
import subprocess
import tarfile
import threading
from contextlib import contextmanager
from functools import partial
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer

import pytest

from kit.errors import InputError
from kit.host import stacks
from kit.host.execution.environments import require_constrained
from kit.host.execution.shell import stack_variables
from tests.host.stacks.world import project, wheel


@contextmanager
def index_that_answers(world, status):
    class Handler(SimpleHTTPRequestHandler):
        def send_head(self):
            self.send_error(status)

        def log_message(self, *arguments):
            pass

    with ThreadingHTTPServer(("127.0.0.1", 0), partial(Handler, directory=world.index)) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        try:
            yield f"http://me:hunter2@127.0.0.1:{server.server_port}/simple"
        finally:
            server.shutdown()


@pytest.mark.parametrize(
    ("variable", "status", "said"),
    [
        ("PIP_INDEX_URL", 401, "wants credentials"),
        ("PIP_EXTRA_INDEX_URL", 401, "wants credentials"),
        ("PIP_EXTRA_INDEX_URL", 403, "refuses access"),
        ("PIP_INDEX_URL", 429, "limits the rate"),
        ("PIP_EXTRA_INDEX_URL", 503, "fault of its own"),
        ("PIP_INDEX_URL", 404, "nor even numpy"),
    ],
)
def test_an_index_that_refuses_is_named_and_no_pin(world, monkeypatch, variable, status, said):
    with index_that_answers(world, status) as url:
        monkeypatch.setenv(variable, url)
        with pytest.raises(stacks.BuildError, match=said) as raised:
            world.resolve(requirements=world.file("mine.txt", "private==1.0"))
    message = str(raised.value)
    assert "127.0.0.1" in message and "unsatisfiable" not in message and "hunter2" not in message


def test_a_conflict_stays_one_beside_an_index_that_refuses(world, monkeypatch):
    with index_that_answers(world, 401) as url:
        monkeypatch.setenv("PIP_EXTRA_INDEX_URL", url)
        with pytest.raises(InputError, match="cannot be met"):
            world.resolve("library==2.0", "tokens==1.0")


def test_expired_credentials_do_not_pass_for_the_newest_release(world):
    world.resolve("libtpu")
    with index_that_answers(world, 503) as url:
        assert world.moved("libtpu", sources=stacks.Sources(index=url)) == {"libtpu": "4"}
    with index_that_answers(world, 401) as url, pytest.raises(stacks.BuildError, match="401"):
        world.resolve("libtpu", sources=stacks.Sources(index=url))


def test_only_binary_keeps_a_source_archive_from_being_built(world, tmp_path):
    source = project(tmp_path / "chip-1.0", "chip", "1.0")
    with tarfile.open(world.root / "chip-1.0.tar.gz", "w:gz") as archive:
        archive.add(source, source.name)
    sources = stacks.Sources(find_links=(str(world.root),))
    mine = world.file("mine.txt", "--only-binary :all:\nchip")
    with pytest.raises(InputError, match="no usable wheels"):
        world.resolve(requirements=mine, sources=sources)
    world.file("mine.txt", "--only-binary :all:\n--no-binary chip\nchip")
    assert "chip" in world.resolve(requirements=mine, sources=sources).packages


def test_a_misspelt_constraint_is_refused_and_a_real_look_alike_is_not(world):
    world.publish("token", "3.0")
    world.publish("librar", "3.0", tag="py3-none-win_arm64")
    right = "other==2.0\ntoken==3.0\nlibrar==3.0\nnot-on-any-index==1"
    assert world.moved(constraints=world.file("pins.txt", right)) == {"other": "2.0"}
    for line, meant in [("libary==2.0", "library"), ("token==2.0", "tokens")]:
        pins = world.file("pins.txt", f"other==2.0\n{line}")
        with pytest.raises(InputError, match=f"line 2: .* Did you mean '{meant}'"):
            world.resolve(constraints=pins)
    with pytest.raises(InputError, match="Did you mean 'tokens'"):
        world.resolve(requirements=world.file("mine.txt", "library\n-c pins.txt"))


def test_with_no_index_to_ask_a_slip_is_still_refused(world):
    folders = tuple(str(folder) for folder in world.index.iterdir())
    sources = stacks.Sources(find_links=folders, offline=True)
    assert not world.moved(constraints=world.file("pins.txt", "pytorch==1"), sources=sources)
    with pytest.raises(InputError, match="Did you mean 'library'"):
        world.resolve(constraints=world.file("pins.txt", "libary==2.0"), sources=sources)


def test_constraints_must_bear_on_some_case(world):
    pins = world.file("pins.txt", "libtpu==1")
    found = [world.resolve(constraints=pins, needs=needs) for needs in [(), ("libtpu",)]]
    require_constrained({resolution.request: resolution for resolution in found})
    with pytest.raises(InputError, match="names only libtpu"):
        require_constrained({found[0].request: found[0]})


def test_a_misspelt_extra_is_refused(world):
    with pytest.raises(InputError, match="Did you mean 'tpu'"):
        world.build("torch-xla[tpuu]")


def test_own_code_in_a_stack_keeps_pythonpath_but_for_installs_and_overrides(
    world, tmp_path, monkeypatch
):
    for file in ("src/mine.py", "fork/other/__init__.py", "site/library/__init__.py"):
        (tmp_path / file).parent.mkdir(parents=True)
        (tmp_path / file).write_text("VERSION = 'mine'")
    (tmp_path / "site/library-9.dist-info").mkdir()
    (tmp_path / "site/library-9.dist-info/METADATA").write_text("Name: library\nVersion: 9\n")
    monkeypatch.setenv("PYTHONPATH", os.pathsep.join(["src", "fork", "site"]))

    def versions(built):
        code = "import mine, other, library; print(mine.VERSION, other.VERSION, library.VERSION)"
        variables = stack_variables(built, tmp_path / "kit")
        said = subprocess.check_output([built.python, "-c", code], env=variables, cwd=world.root)
        return said.decode().split()

    built = world.build(runs_own_code=True)
    assert versions(built) == ["mine", "mine", "1.0"]
    assert list(built.direct) == ["other"] and len(built.warnings) == 2
    assert versions(world.build("other==2.0", runs_own_code=True)) == ["mine", "2.0", "1.0"]
    assert world.build().own_path == ()
    existing = world.build(python=built.python)
    assert versions(existing) == ["mine"] * 3 and existing.packages["library"] == "9"


def test_cleaning_spares_the_users_folders_of_the_same_names(world):
    cache = stacks.cache_dir()
    own = [cache / name for name in ("code/train.py", "wheels/a.whl", "environments/dev/env.yml")]
    for file in own:
        file.parent.mkdir(parents=True)
        file.write_text("mine")
    world.start(world.request()).communicate()
    assert len(stacks.cache_entries()) == 2
    stacks.clean_cache()
    assert stacks.cache_entries() == [] and not any((cache / "resolutions").iterdir())
    assert all(file.read_text() == "mine" for file in own)


def test_saving_wheels_loses_no_build_of_the_same_name(world):
    mine = wheel(world.root / "saved", "other", "1.0", code="MINE = True")
    content = mine.read_bytes()
    stacks.save_wheels(world.resolve(), mine.parent, print)
    assert mine.read_bytes() == (world.index / "other" / mine.name).read_bytes()
    assert [file.read_bytes() for file in mine.parent.glob("*.old")] == [content]
