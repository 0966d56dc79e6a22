import json
import shutil
import subprocess
import sys
import textwrap

import pytest
from uv import find_uv_bin

from kit.errors import InputError
from kit.host import stacks
from kit.host.blame.sides import read_side, resolve_side
from kit.host.planning.catalog import load_catalog
from tests.host.stacks.world import PYTHON, digest, evaluate, project, wheel

BLOCK = "# /// script\n# dependencies = {}\n# ///\n"


@pytest.fixture
def app(world, monkeypatch):
    """A user's project, in which uv reads the project's own settings."""
    monkeypatch.delenv("UV_NO_CONFIG")
    monkeypatch.setenv("XDG_CONFIG_HOME", str(world.root))
    return App(world)


class App:
    def __init__(self, world):
        self.world, self.folder = world, world.root / "app"
        self.folder.mkdir()

    def write(self, dependencies, more="", folder=None, name="app", package=False):
        folder, build = folder or self.folder, ""
        folder.mkdir(exist_ok=True, parents=True)
        if package:
            project(folder, name, "1", requires=dependencies)
            build = (folder / "pyproject.toml").read_text()
        head = f'[project]\nname = "{name}"\nversion = "1"\nrequires-python = ">={PYTHON}"\n'
        text = f"{head}dependencies = {json.dumps(dependencies)}\n{more}\n{build}"
        (folder / "pyproject.toml").write_text(text, encoding="utf-8")
        return folder / "pyproject.toml"

    def uv(self, *arguments):
        options = ["--default-index", self.world.index.as_uri(), "--python", sys.executable]
        subprocess.run([find_uv_bin(), "-q", *arguments, *options], cwd=self.folder, check=True)

    def lock(self, *arguments, **options):
        self.write(*arguments, **options)
        self.uv("lock")
        return self.folder / "uv.lock"

    def files(self):
        return {file: digest(file) for file in self.folder.rglob("*") if file.is_file()}

    def versions(self, file, *names, **fields):
        packages = self.world.resolve(requirements=file, **fields).packages
        return [packages[name].version if name in packages else None for name in names]


def test_a_lock_gives_its_versions_and_hashes_and_yields_to_an_upgrade(app, world):
    forks = ["libtpu==1; python_version < '3.30'", "libtpu==2; python_version >= '3.30'"]
    lock = app.lock(
        ["library==1.0", *forks], '[dependency-groups]\ndev = ["other"]\ndoc = ["cuda"]'
    )
    before = app.files()
    packages = world.resolve(requirements=lock).packages
    assert [packages[name].version for name in ("tokens", "libtpu", "other")] == ["1.0", "1", "2.0"]
    assert world.hashed("tokens", "1.0").endswith(*packages["tokens"].hashes)
    moved = world.moved(requirements=lock, upgrade=("library",))
    assert moved == {"library": "2.0", "tokens": "2.0"}
    assert app.files() == before


def test_a_script_gives_its_requirements_and_the_stack_fills_in(app, world):
    script = world.root / "train.py"
    script.write_text(BLOCK.format(["library>1", "other"]), "utf-8-sig", newline="\r\n")
    assert stacks.has_inline_metadata(script)
    assert app.versions(script, "library", "other", "torch") == ["2.0", "1.0", "2.5.1"]
    assert not stacks.has_inline_metadata(world.file("plain.py", "# /// other\n# ///\nx = 1"))


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("# /// script\n# dependencies = []\nx = 1", "line 1: .* is not closed"),
        ("\n" + BLOCK.format("[torch]"), "valid TOML.*line 3"),
        (BLOCK.format('"torch"'), "not a list of strings"),
        (BLOCK.format([]) + "\n" + BLOCK.format([]), "more than one"),
    ],
)
def test_a_malformed_block_is_refused(tmp_path, text, cause):
    (tmp_path / "train.py").write_text(text)
    with pytest.raises(InputError, match=cause):
        stacks.has_inline_metadata(tmp_path / "train.py")


@pytest.mark.parametrize(
    ("name", "text", "cause"),
    [
        ("plain.py", "x = 1", "has no `# /// script` block"),
        ("uv.lock", "<<<<<<< HEAD\nversion = 1", "does not hold valid TOML"),
        ("uv.lock", 'version = 1\n[[package]]\nname = "a"', "lacks 'source'"),
        ("poetry.lock", '[[package]]\nname = "a"\n[metadata]', "lock of Poetry"),
        ("pyproject.toml", '[tool.poetry]\nname = "a"', "only Poetry's tables"),
        ("pyproject.toml", "[tool.ruff]", r"no \[project\] table"),
        ("pyproject.toml", '[project]\nrequires-python = "new"', "does not follow its format"),
        ("pylock.toml", 'lock-version = "1.0"', "created-by"),
        ("old.py", '# /// script\n# requires-python = "<3.9"\n# ///', "needs Python <3.9"),
    ],
)
def test_a_file_that_names_no_environment_is_refused(tmp_path, world, name, text, cause):
    with pytest.raises(InputError, match=cause):
        world.resolve(requirements=world.file(name, text))


@pytest.mark.slow
def test_every_kind_of_file_serves_as_requirements_constraints_and_a_side(app, world, tmp_path):
    unlocked = shutil.copy(app.write(["library", "tokens>1"]), tmp_path / "pyproject.toml")
    lock = app.lock(["library", "tokens>1"])
    app.uv("export", "-o", "pylock.gpu.toml")
    copy = tmp_path / "old.lock"
    copy.write_text(lock.read_text("utf-8"), "utf-8-sig", newline="\r\n")
    catalog = load_catalog()
    for file in (
        lock,
        copy,
        app.folder / "pylock.gpu.toml",
        app.folder / "pyproject.toml",
        unlocked,
    ):
        assert app.versions(file, "library", "other") == ["2.0", None]
        assert world.moved(constraints=file) == {"library": "2.0", "tokens": "2.0"}
        side = resolve_side(read_side(str(file), "any", catalog), world.request(), catalog, print)
        assert side.packages["library"].version == "2.0"
        assert bool(side.packages["library"].hashes) == (file != unlocked)


@pytest.mark.slow
@pytest.mark.parametrize("name", ["uv.lock", "pylock.toml"])
def test_a_wheel_that_changed_since_the_lock_is_refused(app, world, name):
    app.lock(["other==1.0"])
    app.uv("export", "-o", "pylock.toml")
    world.publish("other", "1.0", code="CHANGED = True")
    with pytest.raises(stacks.BuildError, match=r"other==1\.0 matches none"):
        world.build(requirements=app.folder / name)


@pytest.mark.slow
def test_the_projects_own_packages_are_installed_whatever_they_ask_today(app, world, tmp_path):
    app.write(["other"], folder=app.folder / "members/part", name="part", package=True)
    app.write(["cuda"], folder=app.folder / "members/apart", name="apart")
    file = wheel(world.root / "vendored", "loose", "3")
    more = '[tool.uv.workspace]\nmembers = ["members/*"]\n[tool.uv.sources]\n'
    more += f'part = {{workspace = true}}\nloose = {{path = "../vendored/{file.name}"}}'
    lock = app.lock(["library==1.0", "part", "loose"], more, package=True)
    before = app.files()
    built = world.build(requirements=lock)
    assert [evaluate(built, name) for name in ("app", "part", "loose")] == ["1", "1", "3"]
    assert world.moved(requirements=lock, upgrade=("library",))["library"] == "2.0"
    assert app.versions(app.folder / "members/part/pyproject.toml", "other", "app") == ["2.0", None]
    assert app.files() == before
    (app.folder / "report.html").write_text("a run's output")
    assert world.build(requirements=lock).python == built.python
    (world.root / "away").mkdir()
    away = shutil.copy(lock, world.root / "away/old.lock")
    assert app.versions(away, "app", "other", "loose") == [None, "2.0", "3"]
    lock.unlink()
    assert app.versions(app.folder / "pyproject.toml", "app", "part", "other") == ["1", "1", "1.0"]


@pytest.mark.slow
def test_a_git_source_stays_at_its_locked_commit(app, world, tmp_path):
    def commit(state):
        project(tmp_path / "fork", "other", "9", f"STATE = {state}")
        author = ["-c", "user.name=t", "-c", "user.email=t@example.org"]
        git = ["git", "-C", tmp_path / "fork", *author]
        for arguments in (["init", "-q"], ["add", "."], ["commit", "-qm", "state"]):
            subprocess.run([*git, *arguments], check=True)

    commit(1)
    lock = app.lock(["other"], f'[tool.uv.sources]\nother = {{git = "{tmp_path.as_uri()}/fork"}}')
    app.uv("export", "-o", "pylock.toml")
    commit(2)
    for file in (lock, app.folder / "pylock.toml"):
        assert evaluate(world.build(requirements=file), "other", "STATE") == "1"


@pytest.mark.slow
def test_an_index_and_overrides_of_uvs_are_followed(app, world, tmp_path):
    world.publish("torch", "2.9.0+cpu", index=tmp_path / "cpu")
    wanted = ["torch", "library==1.0"]
    more = '[tool.uv]\noverride-dependencies = ["tokens==2.0"]\nsources.torch = {index = "cpu"}\n'
    more += f'index = [{{name = "cpu", url = "{tmp_path.as_uri()}/cpu", explicit = true}}]'
    names, expected = ("torch", "library", "tokens"), ["2.9.0+cpu", "1.0", "2.0"]
    assert app.versions(app.write(wanted, more), *names) == expected
    script = app.folder / "train.py"
    block = textwrap.indent(f"dependencies = {wanted}\n{more}", "# ")
    script.write_text(f"# /// script\n{block}\n# ///\n", "utf-8-sig")
    before = app.files()
    assert app.versions(script, *names) == expected
    assert app.files() == before
    script.write_text(script.read_text("utf-8-sig"), "utf-8")  # uv misreads the mark
    app.uv("lock", "--script", "train.py")
    assert world.resolve(requirements=script).packages["torch"].hashes
    alone = shutil.move(app.lock(wanted, more), tmp_path / "old.lock")
    built = world.build(requirements=alone)
    assert [built.packages[name] for name in names] == expected


@pytest.mark.slow
def test_what_an_extra_locks_is_used_only_where_the_kit_needs_it(app):
    lock = app.lock([], '[project.optional-dependencies]\ntrain = ["torch==2.8.0", "other"]')
    assert app.versions(lock, "torch", "other") == ["2.8.0", None]
    more = '[project.optional-dependencies]\na = ["torch==2.8.0"]\nb = ["torch==2.9.0"]\n'
    lock = app.lock([], more + '[tool.uv]\nconflicts = [[{extra = "a"}, {extra = "b"}]]')
    assert app.versions(lock, "torch") == ["2.5.1"]
    assert any("conflict" in message for message in app.world.messages)


@pytest.mark.slow
def test_a_pyproject_means_the_lock_beside_it_unless_that_is_stale(app, world):
    lock = app.lock(["other"])
    world.publish("other", "3.0")
    assert app.versions(app.folder / "pyproject.toml", "other") == ["2.0"]
    with pytest.raises(InputError, match=r"out of date: .* asks for other>2, and it has 2\.0"):
        world.resolve(requirements=app.write(["other>2"]))
    assert app.versions(lock, "other") == ["2.0"]


@pytest.mark.slow
def test_dynamic_dependencies_are_read_anew_and_static_ones_need_no_index(app, world):
    file = app.folder / "pyproject.toml"
    for version in ("1.0", "2.0"):
        project(app.folder, "app", "1", requires=[f"other=={version}"])
        head = '[project]\nname = "app"\nversion = "1"\ndynamic = ["dependencies"]\n'
        file.write_text(head + file.read_text())
        assert app.versions(file, "app", "other") == ["1", version]
    assert app.versions(app.write(["library>1"]), "library") == ["2.0"]
    shutil.rmtree(world.index / "library")
    assert app.versions(file, "library") == ["2.0"]


@pytest.mark.slow
def test_a_lock_for_other_platforms_is_refused(app, world):
    lock = app.lock(["other"], "[tool.uv]\nenvironments = [\"sys_platform == 'win32'\"]")
    with pytest.raises(InputError, match="is only for sys_platform"):
        world.resolve(requirements=lock)


@pytest.mark.slow
def test_an_override_of_the_working_folder_never_silently_undoes_a_pin(app, world, monkeypatch):
    lock = app.lock(["library==1.0"], '[tool.uv]\noverride-dependencies = ["tokens==2.0"]')
    assert world.moved("tokens==1.0", requirements=lock) == {"tokens": "1.0"}
    monkeypatch.chdir(app.folder)
    assert app.versions(lock, "library", "tokens") == ["1.0", "2.0"]
    with pytest.raises(InputError, match="tokens"):
        world.resolve("tokens<2", requirements=lock)
