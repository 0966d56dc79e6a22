import shutil
import subprocess
import threading
from functools import partial
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer

import pytest

from kit.host import stacks
from tests.host.runner.project import is_gone, wait_for
from tests.host.stacks.world import evaluate, project


def site(environment):
    return next(environment.python.parents[1].glob("lib/*/site-packages"))


def test_needs_share_an_environment_and_siblings_share_bytecode(world):
    plain = world.build()
    assert world.build(needs=("library", "tokens>=1")).python == plain.python
    sibling = world.build("other==2.0")
    for name, shared in (("torch", True), ("other", False)):
        first, second = (next(site(built).glob(f"{name}/*/*.pyc")) for built in (plain, sibling))
        assert first.samefile(second) == shared
    assert (evaluate(plain, "other"), evaluate(sibling, "other")) == ("1.0", "2.0")


@pytest.mark.parametrize(
    "damage",
    [
        lambda built: (site(built) / "other/__init__.py").write_text("VERSION = 'edited'"),
        lambda built: shutil.rmtree(site(built) / "other"),
        lambda built: built.python.unlink(),
    ],
)
def test_a_damaged_environment_is_built_again(world, damage):
    damage(world.build())
    assert evaluate(world.build(), "other") == "1.0"
    assert any("damaged" in message for message in world.messages)


def test_a_failed_or_killed_install_is_never_used(world):
    resolution = world.resolve()
    (world.index / "other").rename(world.index / "away")
    shutil.rmtree("uv")
    with pytest.raises(stacks.BuildError, match="other"):
        stacks.build(resolution, print)
    (world.index / "away").rename(world.index / "other")
    killed = world.start(world.request(), progress="lambda m: 'bytecode' in m and os._exit(9)")
    killed.communicate()
    assert "half-built" in [entry.label for entry in stacks.cache_entries()]
    assert evaluate(world.build(), "other") == "1.0"
    assert "Compiling bytecode" in world.messages


def test_a_stuck_build_ends_at_its_deadline(world, monkeypatch):
    source = project(world.root / "stuck", "stuck", "1.0")
    hang = f"open({str(source / 'pid')!r}, 'w').write(str(os.getpid())); time.sleep(900)"
    (source / "backend.py").write_text(f"import os, time; {hang}")
    monkeypatch.setenv("KIT_BUILD_TIMEOUT", "8")
    with pytest.raises(stacks.BuildError, match="within 8 s"):
        world.build(source)
    wait_for(lambda: is_gone(int((source / "pid").read_text())))


def test_runs_share_a_cache_and_cleaning_spares_what_they_use(world):
    runs = [world.start(world.request()) for _ in range(2)]
    output = ""
    for run in runs:
        while (line := run.stdout.readline()) not in ("ready\n", ""):
            output += line
    assert output.count("Building tiny") == 1
    stacks.clean_cache()
    assert [entry.label for entry in stacks.cache_entries()] == ["tiny"]
    for run in runs:
        run.communicate()
        assert run.returncode == 0
    stacks.clean_cache()
    assert stacks.cache_entries() == []


def test_a_built_stack_needs_no_index_and_no_password_is_kept(world):
    requests = []

    class Handler(SimpleHTTPRequestHandler):
        def log_message(self, *arguments):
            requests.append(self.path)

    with ThreadingHTTPServer(("127.0.0.1", 0), partial(Handler, directory=world.index)) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        url = f"http://me:hunter2@127.0.0.1:{server.server_port}"
        sources = stacks.Sources(index=url)
        try:
            built = world.build(sources=sources)
            remote = world.build(f"{url}/other/other-2.0-py3-none-any.whl", sources=sources)
            stacks.lock(world.stack, sources, world.messages.append)
            world.resolve(sources=sources)
            requests.clear()
            assert world.build(sources=sources) == built
            assert requests == []
        finally:
            server.shutdown()
    assert world.build(sources=stacks.Sources(index=f"{url}/moved")) == built
    with pytest.raises(stacks.BuildError, match="out of reach") as raised:
        world.build(upgrade=("library",), sources=sources)
    assert "hunter2" not in f"{raised.value} {world.messages} {remote}"
    files = [file for file in world.root.rglob("*") if file.is_file() and not file.is_symlink()]
    assert [file for file in files if b"hunter2" in file.read_bytes()] == []


def test_saved_wheels_build_with_no_network(world):
    isolated = ["unshare", "--map-root-user", "--net"]
    if not shutil.which("unshare") or subprocess.run([*isolated, "true"]).returncode:
        pytest.skip("network namespaces are not allowed here")
    stacks.save_wheels(world.resolve(), world.root / "saved", print)
    for folder in (world.index, stacks.cache_dir(), "uv"):
        shutil.rmtree(folder)
    sources = stacks.Sources(find_links=(str(world.root / "saved"),), offline=True)
    output, _ = world.start(world.request(sources=sources), prefix=isolated).communicate()
    assert "Building tiny" in output
    assert output.endswith("ready\n")
