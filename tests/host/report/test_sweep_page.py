"""What the reports say of a sweep over architectures."""

import io
from dataclasses import replace

import pytest
from bs4 import BeautifulSoup
from rich.console import Console

from kit.host.report import merge_runs, print_recap
from kit.host.report.rows import alone
from kit.results import Architecture, Check, Status, Timing
from tests.host.report.runs import FAULT, passed, run_of, write_case, write_run
from tests.host.report.swept import (
    COLUMNS,
    crashed_row,
    mixed_rows,
    partly,
    row,
    sweep_of,
    unbuilt,
    wrong,
)

SUMMARY = (
    "7 architectures: 2 passed (1 only partly compared), 3 failed, 1 known and 1 not built by the "
    "kit. Failing: gpt2, mamba and swin."
)
COMMAND = "kit run architectures/cpu@stock -p types=gpt2,mamba,swin"


def read(path):
    return BeautifulSoup(path.read_text(), "html.parser")


def texts(page, selector):
    return [" ".join(item.get_text(" ").split()) for item in page.select(selector)]


def names(page):
    return [text.split()[0] for text in texts(page, "tr[data-case] th")]


def cell(page, name, column):
    """Its mark, and what it opens."""
    found = page.select("tr[data-case]")[names(page).index(name)].select("td")
    button = found[[*COLUMNS, "fallbacks"].index(column)].button
    return button.text, page.find(id=button["popovertarget"])


@pytest.fixture(scope="module")
def page(tmp_path_factory):
    return read(write_case(sweep_of(*mixed_rows()), tmp_path_factory.mktemp("run")))


def test_the_kits_failures_are_counted_apart_from_the_devices(page):
    assert texts(page, ".kinds tr")[1:] == [
        "causal language model 4 3 75% 1 0",
        "image classifier 3 1 33% 1 1",
        "all 7 4 57% 2 1",
    ]
    assert texts(page, "#unbuilt li") == ["timm image classifier KeyError: 'patch_size'"]


def test_an_operator_is_right_wrong_missing_or_on_the_cpu(tmp_path):
    def operator(name, *cells, **fields):
        return Architecture(name, checks=[Check("runs", Status.PASSED), *cells], **fields)

    right = Check("forward", Status.PASSED)
    rows = [
        operator("abs", right),
        operator("elu", right, wrong("elu", "backward")),
        operator("erf", right, fallbacks={"aten::erf": 1}),
        operator("qr", Check("forward", Status.SKIPPED)),
        crashed_row("stft"),
    ]
    page = read(write_case(sweep_of(*rows, parameters={"names": None}), tmp_path))
    assert texts(page, "#architectures .reason") == [
        "5 operators: 1 right, 1 wrong, 1 missing, 1 on the CPU and 1 not judged."
    ]
    assert texts(page, "tr[data-case] th")[:2] == ["elu wrong", "stft missing"]
    assert texts(page, "tr[data-case] code")[0].endswith("-p names=elu")


def test_the_to_do_list_starts_with_what_blocks_most(page):
    assert texts(page, "#to-do code") == ["aten.cumsum", "aten.conv1d", "aten.erf", "aten.topk"]
    assert texts(page, "#to-do li")[2] == "aten.erf 2 architectures , 5 calls bert and llama"


def test_red_rows_come_first_and_each_mark_explains_itself(page):
    assert names(page) == ["gpt2", "mamba", "swin", "resnet", "bert", "llama"]
    assert texts(page, ".matrix thead th")[1:] == [*COLUMNS, "CPU fallbacks"]
    for name, column, mark, words in [
        ("gpt2", "cache", "✗", "5× the limit), at gpt2: logits after a cache"),
        ("mamba", "runs", "✗", "NotImplementedError: no kernel"),
        ("resnet", "buffers", "◆", FAULT.title),
        ("bert", "causal", "–", "Does not apply. It is bidirectional."),
        ("llama", "packing", "○", "Not judged. It takes no position_ids."),
        ("llama", "cache", "◐", "only partly compared. Beams raise"),
        ("llama", "fallbacks", "2", "aten.topk: 40 calls"),
    ]:
        shown, opened = cell(page, name, column)
        assert shown == mark and words in opened.text
    opened = cell(page, "gpt2", "cache")[1]
    assert opened.code.text == "kit run architectures/cpu@stock -p types=gpt2"
    assert opened.a["href"] == "../gpt2%20%231/cache.py"


def test_a_rows_command_keeps_all_but_the_choice_of_rows():
    rerun = "kit run a+bf16/cpu@stock -p types=popular -p seed=1 -p part=1/2 --with 'x>1' --strict"
    expected = "kit run a+bf16/cpu@stock -p seed=1 --with 'x>1' --strict -p types=t5"
    assert alone(sweep_of(rerun=rerun), ["t5"]) == expected


def test_five_hundred_rows_are_small_and_their_text_stays_text(tmp_path):
    evil = '<img src="x">'
    odd = row(evil, wrong(evil), Check("loss", Status.SKIPPED, detail=evil), fallbacks={evil: 1})
    rows = [odd, replace(unbuilt(evil), unbuilt=evil, kind=evil), *mixed_rows(500)]
    text = write_case(sweep_of(*rows), tmp_path).read_text()
    assert len(text) < 300_000
    assert "<img src" not in text and "&lt;img src" in text


def test_every_summary_counts_the_rows(tmp_path):
    run = run_of(sweep_of(*mixed_rows()))
    write_run(run, tmp_path)
    print_recap(run, tmp_path, Console(file=(recap := io.StringIO())))
    markdown = (tmp_path / "summary.md").read_text().replace("\\", "")
    for text in (recap.getvalue(), markdown, read(tmp_path / "index.html").text):
        assert SUMMARY in text and COMMAND in text


def test_merged_parts_make_one_grid(tmp_path):
    folders = []
    for index in (1, 2):
        rerun = f"kit run architectures/cpu@stock -p part={index}/2"
        rows, case_id = mixed_rows()[index - 1 :: 2], f"architectures~{index}of2/cpu@stock"
        part = sweep_of(*rows, case_id=case_id, rerun=rerun)
        folders.append(write_run(run_of(part), tmp_path / str(index)))
    merge_runs(folders, merged := tmp_path / "merged")
    [card] = read(merged / "index.html").select(".sweep")
    assert SUMMARY in card.text and card.code.text == COMMAND
    whole = read(merged / card.a["href"].partition("#")[0])
    assert names(whole) == ["gpt2", "mamba", "swin", "resnet", "bert", "llama"]


def test_any_case_shows_its_tokens_a_second_and_what_it_left_out(tmp_path):
    timing = Timing([0.1], 0, tokens_per_second=812.0)
    case = passed("llama/cpu@stock", timing=timing, checks=[partly(4, 1), partly(4, 0, "loss")])
    write_run(run_of(case, passed()), tmp_path)
    for path, column in ((case.report, ["812"]), ("index.html", ["—", "812"])):
        page = read(tmp_path / path)
        place = texts(page, ".timings thead th").index("Tokens/s") + 1
        assert texts(page, f".timings > tr > :nth-child({place})") == column
        assert texts(page, ".checks .detail") == ["Beams raise on the CPU too."]
    assert "Tokens/s" not in (tmp_path / passed().report).read_text()
