"""Catalogs, selectors, notebooks and parameters, as people save and type them."""

import json
from contextlib import suppress

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from kit.errors import InputError
from kit.host.execution.pairs import PAIRS, pair_notebooks
from kit.host.planning.catalog import SHIPPED, load_catalog
from kit.host.planning.notebook import read_notebook
from kit.host.planning.options import Selection, Settings
from kit.host.planning.parameters import declared_parameters
from kit.host.planning.plan import plan_run
from kit.host.planning.selection import other_shards, select
from tests.host.runner.project import write_notebook

SEEDED = settings(derandomize=True, deadline=None, database=None)
CATALOG = """\
[workloads.mine]
notebook = "mine.ipynb"
devices = ["xla-*"]
variants.long = { steps = 9 }

[suites.inner]
cases = ["mine/xla-cpu@stock", "bert/cpu", "bert/xla-cpu"]
on_device.xla-cpu = ["mine+long/xla-cpu"]

[suites.outer]
include = ["inner", "outer"]
"""
DECLARED = declared_parameters("""\
steps: int | None = None
size: Literal["tiny", "small"] = "tiny"
rate, flag = 0.1, True
name = "x"
anything = None
layers = [1]
either: int | float | bool | str = 0
""")
KIT = load_catalog(SHIPPED)


def load(folder, text=CATALOG, encoding="utf-8"):
    (folder / "notebooks").mkdir(exist_ok=True)
    (folder / "notebooks/catalog.toml").write_bytes(text.encode(encoding))
    return load_catalog(folder)


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_files_from_windows_read_like_clean_ones(tmp_path, encoding):
    assert load(tmp_path, CATALOG.replace("\n", "\r\n"), encoding) == load(tmp_path)
    path = write_notebook(tmp_path / "a.ipynb", "a = 1\nb = 'é'")
    clean = read_notebook(path)
    data = json.loads(path.read_text().replace("\\n", "\\r\\n").replace("parameters", "Parameters"))
    data["metadata"]["kernelspec"] = {"name": "someone-elses"}
    path.write_text(json.dumps(data), encoding=encoding)
    assert read_notebook(path) == clean


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("notebook =", "notebok =", "line 2: unknown key workloads.mine.notebok.*'notebook'"),
        ('["xla-*"]', '"xla-*"', "line 3: workloads.mine.devices"),
        ('["xla-*"]', "[" * 5000, "not valid TOML"),
        ('"inner", "outer"', '"iner"', "Did you mean 'inner'"),
        ("[workloads.mine]", "format = 2\n[workloads.mine]", "format 2"),
        ("[workloads.mine]", 'format = "1"\n[workloads.mine]', "Write format = 1"),
    ],
    ids=["key", "type", "nesting", "include", "format", "quoted-format"],
)
def test_a_wrong_catalog_is_refused_with_its_place(tmp_path, old, new, message):
    with pytest.raises(InputError, match=f"catalog.toml.*{message}"):
        load(tmp_path, CATALOG.replace(old, new))


def test_selecting(tmp_path):
    catalog = load(tmp_path)

    def chosen(**selection):
        return {case.id: case.required for case in select(catalog, Selection(**selection))}

    assert chosen() == chosen(suites=("smoke",))
    assert chosen(cases=("BERT/cpu",), suites=("outer",)) == {
        "bert/cpu@stock": True,
        "mine/xla-cpu@stock": False,
        "bert/xla-cpu@xla": False,
    }
    assert chosen(suites=("outer",), device="xla-cpu") == dict.fromkeys(
        ["mine/xla-cpu@stock", "bert/xla-cpu@xla", "mine+long/xla-cpu@xla"], True
    )
    assert list(chosen(cases=("mi*+*/*cpu",))) == ["mine/xla-cpu@xla", "mine+long/xla-cpu@xla"]
    assert list(chosen(cases=("bert/cpu@stock",), stack="xla")) == ["bert/cpu@xla"]
    with pytest.raises(InputError, match="Did you mean 'xla-cpu'"):
        chosen(device="xla_cpu")


def test_a_catalogs_devices_are_read_in_any_letter_case(tmp_path):
    text = CATALOG.replace('["xla-*"]', '["CPU", "XLA-*"]\nexcept_devices = ["Xla-Cpu"]')
    catalog = load(tmp_path, text.replace("on_device.xla-cpu", "on_device.CPU"))
    assert [catalog.workloads["mine"].applies_on(d) for d in ("cpu", "xla-cpu")] == [True, False]
    cases = select(catalog, Selection(suites=("inner",), device="cpu"))
    assert {case.id: case.applies for case in cases}["mine+long/cpu@stock"]


def test_a_notebooks_device_is_read_in_any_letter_case(tmp_path):
    path = write_notebook(tmp_path / "a.ipynb", "1", parameters='device = "CPU"')
    assert [case.id for case in select(KIT, Selection(cases=(str(path),)))] == ["a/cpu@stock"]


def test_a_fraction_for_a_whole_default_is_refused_with_the_remedy():
    with pytest.raises(InputError, match="write `decay: float`"):
        declared_parameters("decay = 0", is_kits=False)["decay"].parse("0.01")


@pytest.mark.parametrize(
    ("old", "new", "key"),
    [
        ('["xla-*"]', '["cpu", "xla_cpu"]', "workloads.mine"),
        ('devices = ["xla-*"]', 'except_devices = ["xla_cpu"]', "workloads.mine"),
        ("on_device.xla-cpu", "on_device.xla_cpu", "suites.inner.on_device"),
    ],
)
def test_an_unknown_device_in_a_catalog_is_an_error(tmp_path, old, new, key):
    catalog = load(tmp_path, CATALOG.replace(old, new))
    with pytest.raises(InputError, match=f"catalog.toml, {key}: .*'xla_cpu'.*Did you mean"):
        select(catalog, Selection(suites=("inner",)))


@SEEDED
@given(st.integers(1, 12))
def test_shards_hold_each_case_once(count):
    cases = select(KIT, Selection())
    left = {f"{index}/{count}": other_shards(cases, index, count) for index in range(1, count + 1)}
    for case in cases:
        [holder] = [shard for shard, others in left.items() if case.id not in others]
        assert all(others.get(case.id, holder) == holder for others in left.values())


def test_shards_share_out_the_cases_that_compile():
    cases = select(KIT, Selection())
    for index in (1, 2):
        assert any("/xla-cpu" in case_id for case_id in other_shards(cases, index, 2))


@SEEDED
@given(st.lists(st.sampled_from(["bert", "cpu", "xla", *"+/@*[] \0é"])).map("".join))
def test_any_selector_gives_cases_or_a_message(text):
    with suppress(InputError):
        assert select(KIT, Selection(cases=(text,)))


@pytest.mark.parametrize(
    ("name", "text", "value"),
    [
        ("name", "2.10", "2.10"),
        ("name", "false", "false"),
        ("flag", "False", False),
        ("steps", " 1_000", 1000),
        ("steps", "1e3", 1000),
        ("steps", "007", 7),
        ("steps", "None", None),
        ("flag", " OFF", False),
        ("rate", ".5e-3", 0.0005),
        ("either", "1", 1),
        ("either", "1.0", 1.0),
        ("either", "yes", True),
        ("either", "y", "y"),
        ("either", "0-1", "0-1"),
        ("anything", "007", "007"),
        ("anything", '{"a": [null]}', {"a": [None]}),
        ("layers", "(2, 3)", [2, 3]),
        ("rate", "1", 1.0),
        ("size", "Small", "small"),
        ("anything", "3", 3),
        ("anything", "2.10", "2.10"),
        ("layers", "[2, 'a']", [2, "a"]),
    ],
)
def test_a_value_means_what_was_typed(name, text, value):
    assert repr(DECLARED[name].parse(text)) == repr(value)


@pytest.mark.parametrize(
    "typed",
    [
        *("steps=0", "steps=2.5", "steps=1.000", "rate=0,1", "rate=nan", "rate=1e999"),
        *("flag=maybe", "size=smal", "layers=3", "layers={1}", "layers=[NaN]"),
    ],
)
def test_a_wrong_value_is_refused(typed):
    name, text = typed.split("=")
    with pytest.raises(InputError, match=name):
        DECLARED[name].parse(text)


@SEEDED
@given(st.sampled_from(sorted(DECLARED)), st.text() | st.text("[]{}\"':,.-+e019 "))
def test_any_text_gives_a_valid_value_or_a_message(name, text):
    with suppress(InputError):
        value = DECLARED[name].parse(text)
        assert json.loads(json.dumps(value, allow_nan=False)) == value
        assert name != "name" or value == text


@pytest.mark.parametrize(("name", "message"), [("device", "--device"), ("a", "tag `parameters`")])
def test_a_parameter_that_cannot_be_set(tmp_path, name, message):
    path = write_notebook(tmp_path / "my.ipynb", "a = 1", parameters=None)
    with pytest.raises(InputError, match=message):
        plan_run(KIT, Selection(cases=(str(path),)), Settings(parameters={name: "1"}))


@pytest.mark.parametrize(
    "line", ["files = !ls", "home = %env HOME", "if True:\n    !ls \\\n -l", "%%time", "len?"]
)
def test_a_parameters_cell_may_hold_ipythons_own_syntax(tmp_path, line):
    path = write_notebook(tmp_path / "my.ipynb", parameters=f"{line}\nsteps = 3")
    assert read_notebook(path).parameters["steps"].parse("5") == 5


def test_only_the_kits_own_steps_must_be_positive(tmp_path):
    path = write_notebook(tmp_path / "my.ipynb", parameters="steps = -1")
    settings = Settings(parameters={"steps": "-1"})
    [job] = plan_run(KIT, Selection(cases=(str(path),), device="cpu"), settings).jobs
    assert job.parameters["steps"] == -1
    with pytest.raises(InputError, match="steps must be at least 1"):
        plan_run(KIT, Selection(cases=("bert/cpu",)), settings)


def test_every_shipped_case_can_be_planned():
    jobs = plan_run(KIT, Selection(cases=("*+*/*",), suites=tuple(KIT.suites)), Settings()).jobs
    assert {job.case.name for job in jobs} == set(KIT.workloads)


def test_the_pairs_are_current():
    saved = {path.name: path.read_text(encoding="utf-8") for path in PAIRS.glob("*.ipynb")}
    assert saved == pair_notebooks(KIT), "Run `make pairs`."
    assert read_notebook(PAIRS / "bert-xla-cpu.ipynb").defaults["device"] == "xla-cpu"
