"""Isolated code leaves files, stores and environments as they were, on each kind of system."""

import json
import os
import sqlite3
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from types import SimpleNamespace

import pytest

from kit.launch.process import run_supervised
from tests.host.isolating import contents, system
from tests.host.runner.project import wait_for

DRIVER = """
import json, sys
from kit.isolation import Isolation
from kit.launch.process import run_supervised
from kit.supervision import private_folder

with private_folder() as folder:
    isolation = Isolation(folder, **json.loads(sys.argv[2]))
    ended = run_supervised([sys.executable, "-c", sys.argv[1]], isolation=isolation, seconds=60)
    refusal = isolation.refusal and isolation.refusal.cause
    print(json.dumps({"status": ended.returncode, "output": ended.output, "refusal": refusal}))
"""
START = """
import ctypes, os, shutil, sqlite3, subprocess, sys, tempfile
from pathlib import Path
from kit.isolation.listing import held_back
libc = ctypes.CDLL(None)
"""
CHANGES = [
    "open('best.pt', 'w').write('new'); assert open('best.pt').read() == 'new'",
    "open('../elsewhere/log', 'a').write('more')",
    "open('link', 'w')",
    "assert libc.truncate(b'best.pt', 0) == 0",
    "assert libc.fopen(b'best.pt', b'w')",
    "os.remove('ck/1.pt')",
    "shutil.rmtree('ck'); os.mkdir('ck')",
    "Path('part').write_text('new'); os.replace('part', 'best.pt')",
    "os.rename('ck', 'ck.old'); assert os.listdir('ck.old') == ['1.pt']",
    "os.chmod('best.pt', 0o600); os.utime('best.pt')",
    "os.link('best.pt', 'twin'); open('twin', 'w')",
    "subprocess.run('echo new > best.pt; rm ../elsewhere/log', shell=True, check=True)",
]
NEW_FILES = """
import multiprocessing
from multiprocessing import shared_memory
os.makedirs("run1/part")
Path("run1/part/weights").write_text("made")
os.rename("run1/part", "run1/done")
Path("run1/done/weights").write_text(Path("run1/done/weights").read_text() + " twice")
os.open("train.lock", os.O_CREAT | os.O_EXCL)
import socket; socket.socket(socket.AF_UNIX).bind("control"); socket.socket().bind(("127.0.0.1", 0))
os.makedirs(unpacked := os.environ["HF_HOME"] + "/hub/unpacked/inner")
shutil.move(os.path.dirname(unpacked), "model")
sqlite3.connect("log.db").execute("create table t (x)")
Path(os.environ["HF_HOME"], "hub/model").write_text("downloaded")
tempfile.mkdtemp(), tempfile.TemporaryFile(), open("/dev/null", "w"), open("/dev/stdout", "a")
print(Path("run1/done/weights").read_text(), held_back(), flush=True)
shared = shared_memory.SharedMemory("kit-test-" + Path.cwd().parent.name, create=True, size=64)
lock = multiprocessing.get_context("spawn").Lock()
os.killpg(0, 9)
"""


@pytest.fixture
def world(tmp_path):
    world = tmp_path / "a world, here"
    for name in ("work/best.pt", "work/ck/1.pt", "elsewhere/log", "hf/token", "hf/hub/old"):
        (world / name).parent.mkdir(parents=True, exist_ok=True)
        (world / name).write_text("the user's")
    (world / "work/link").symlink_to("../elsewhere/log")
    (world / "tmp").mkdir()
    return world


def isolated(code, world, kind="overlay", variables=None, **options):
    own = {
        "HF_HOME": world / "hf",
        "TMPDIR": world / "tmp",
        "PYTHONPATH": Path(__file__).parents[2],
    }
    done = subprocess.run(
        [*system(kind), sys.executable, "-c", DRIVER, START + code, json.dumps(options)],
        cwd=world / "work",
        env=os.environ | own | (variables or {}),
        stdout=subprocess.PIPE,
        check=True,
    )
    return SimpleNamespace(**json.loads(done.stdout))


@pytest.mark.parametrize("kind", ["overlay", "user namespace", "guard"])
@pytest.mark.parametrize("change", CHANGES)
def test_no_existing_file_changes(world, kind, change):
    before = contents(world)
    ended = isolated(f"try:\n    {change}\nfinally:\n    print('went on')", world, kind)
    assert contents(world) == before
    if kind == "guard":
        assert str(world) in ended.refusal and "went on" not in ended.output
    else:
        assert (ended.status, ended.refusal) == (0, None), ended.output


@pytest.mark.parametrize("kind", ["overlay", "user namespace", "guard"])
def test_new_files_are_read_back_listed_and_gone_but_for_a_download(world, kind):
    before, shared = contents(world), set(os.listdir("/dev/shm"))
    for _ in range(2):
        ended = isolated(NEW_FILES, world, kind)
        assert "made twice" in ended.output and not ended.refusal
        assert all(name in ended.output for name in ("run1/done/weights", "train.lock", "log.db"))
    assert ("allows no overlay" in ended.output) == (kind == "guard")
    assert (world / "hf/hub/model").read_text() == "downloaded"
    (world / "hf/hub/model").unlink()
    assert contents(world) == before
    assert not [name for name in set(os.listdir("/dev/shm")) - shared if "kit-test" in name]


@pytest.mark.parametrize("variable", ["HF_HUB_CACHE", "HF_DATASETS_CACHE", "TRITON_CACHE_DIR"])
def test_the_users_files_in_a_caches_folder_are_protected(world, variable):
    (world / "elsewhere/models--me--mine").mkdir()
    before = contents(world)
    code = "open('../elsewhere/log', 'w'); open('../hf/token', 'w'); open('../elsewhere/new', 'w')"
    code += "; open('../elsewhere/models--me--mine/config.json', 'w')"
    assert isolated(code, world, variables={variable: str(world / "elsewhere")}).status == 0
    download = world / "elsewhere/models--me--mine/config.json"
    assert download.exists() == (variable == "HF_HUB_CACHE")
    download.unlink(missing_ok=True)
    assert contents(world) == before


def test_a_cache_that_one_start_made_stays_while_another_uses_it(world):
    def meeting(mine, other):
        wait = f"while not os.path.exists('../hf/hub/{other}'): time.sleep(0.01)"
        return f"import time; open('../hf/hub/{mine}', 'w')\n{wait}\n"

    with ThreadPoolExecutor() as threads:
        first = threads.submit(isolated, meeting("first", "second"), world)
        wait_for((world / "hf/hub/first").exists)
        code = meeting("second", "ended") + "open('../hf/xet/chunk', 'w')"
        second = threads.submit(isolated, code, world)
        first.result()
        (world / "hf/hub/ended").touch()
    assert second.result().status == 0 and (world / "hf/xet/chunk").exists()


def test_the_guard_lets_a_database_be_read(world):
    with closing(sqlite3.connect(world / "work/rows.db")) as database:
        database.execute("create table t (x)")
    before, code = contents(world), "print(*sqlite3.connect('rows.db').execute('select 7'))"
    assert isolated(code, world, "guard").output == "(7,)\n" and contents(world) == before


def test_a_mount_inside_the_working_folder_is_covered_too(world):
    code = "open('best.pt', 'w'); open('ck/log', 'w'); os.rename('ck/log', 'moved'); print('ok')"
    mount = 'mount --bind ../elsewhere ck && exec "$@"'
    before, inner = contents(world), system("user namespace")
    done = subprocess.run(
        ["unshare", "-Urm", "sh", "-c", mount, "sh", *inner, sys.executable, "-c", DRIVER,
         START + code, "{}"],
        cwd=world / "work",
        env=os.environ | {"PYTHONPATH": str(Path(__file__).parents[2])},
        capture_output=True,
    )  # fmt: skip
    assert json.loads(done.stdout)["output"] == "ok\n" and contents(world) == before


def test_a_command_that_is_ended_in_place_leaves_no_semaphore():
    code = """
import multiprocessing, time
lock = multiprocessing.get_context("spawn").Lock()
print(lock._semlock.name, flush=True)
time.sleep(99)"""
    ended = run_supervised([sys.executable, "-c", code], seconds=5)
    name = ended.output.split()[0]
    assert name.startswith("/mp-") and not Path(f"/dev/shm/sem.{name[1:]}").exists()


def test_with_no_way_to_protect_files_nothing_starts_unless_that_is_allowed(world):
    code = "open('best.pt', 'w').write('new')"
    assert "did not start" in isolated(code, world, "neither").refusal
    assert (world / "work/best.pt").read_text() == "the user's"
    assert isolated(code, world, "neither", in_place=True).status == 0
    assert (world / "work/best.pt").read_text() == "new"


@pytest.fixture
def store():
    class Handler(BaseHTTPRequestHandler):
        def answer(self):
            server.requests.append(self.command)
            self.send_response(200)
            self.end_headers()

        do_GET = do_PUT = do_POST = do_DELETE = answer

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        server.requests, server.url = [], f"http://127.0.0.1:{server.server_port}"
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        yield server
        server.shutdown()


@pytest.mark.parametrize(
    ("method", "path", "passes"),
    [
        ("GET", "/bucket/data", True),
        ("POST", "/api/models/me/mine/paths-info/main", True),
        ("PUT", "/bucket/best.pt?X-Amz-Signature=hush", False),
        ("POST", "/bucket/best.pt?uploads", False),
        ("DELETE", "/bucket/old.pt", False),
        ("POST", "/api/models/me/mine/commit/main", False),
    ],
)
def test_a_download_leaves_the_machine_and_an_upload_does_not(world, store, method, path, passes):
    request = f"import requests; requests.request({method!r}, {store.url + path!r})"
    ended = isolated(f"subprocess.run([sys.executable, '-c', {request!r}])", world)
    assert store.requests == [method] * passes
    assert passes or (path.partition("?")[0] in ended.refusal and "hush" not in ended.refusal)


@pytest.mark.parametrize(
    ("line", "passes"),
    [
        ("aws s3 cp s3://bucket/data.csv data.csv", True),
        ("aws s3 sync s3://bucket/data ck --endpoint-url http://127.0.0.1:9 --quiet", True),
        ("aws s3 cp best.pt s3://bucket/best.pt --endpoint-url http://127.0.0.1:9", False),
        ("aws s3 rm s3://bucket/old.pt", False),
        ("aws s3 cp --profile me - s3://bucket/best.pt --region north", False),
        ("aws s3api delete-object --bucket bucket --key old.pt", False),
        ("git stash push", True),
        ("git -C . push origin", False),
    ],
)
def test_a_program_may_download_and_may_not_upload(world, line, passes):
    program = world / line.split()[0]
    program.write_text("#!/bin/sh\necho it ran")
    program.chmod(0o700)
    variables = {"PATH": f"{world}:{os.environ['PATH']}"}
    ended = isolated(f"os.system({line!r})", world, variables=variables)
    assert ("it ran" in ended.output, ended.refusal is None) == (passes, passes)


@pytest.mark.parametrize("in_place", [False, True])
def test_an_install_is_left_out_however_it_is_started(world, in_place):
    python, pip = sys.executable, Path(sys.executable).with_name("pip")
    installers = ["pip", "uv pip", "conda", f"{python} -m pip -q", f"{pip}"]
    lines = [f"{installer} install --no-index nothing-at-all" for installer in installers]
    code = f"subprocess.run({' && '.join([*lines, 'pip --version'])!r}, shell=True, check=True)"
    variables = {"PATH": f"{pip.parent}:{os.environ['PATH']}"}
    ended = isolated(code, world, variables=variables, in_place=in_place)
    assert ended.status == 0 and ended.output.count("left this install out") == len(lines)
    assert "pip " in ended.output.splitlines()[-1]
