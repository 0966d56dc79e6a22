"""Made-up results and notebooks for the report's tests."""

import nbformat
from nbformat.v4 import new_code_cell, new_markdown_cell, new_notebook, new_output

from kit.host.report import write_case_page, write_reports
from kit.results import (
    CaseResult,
    Check,
    Finding,
    KnownFault,
    MovedPackage,
    RunResult,
    Scope,
    Status,
    Timing,
)

FAULT = KnownFault(
    "biased-variance",
    "Batch norm stores the biased variance",
    "The device divides by n where PyTorch divides by n - 1. Gradients are right.",
)


def passed(case_id="bert/cpu@stock", **fields):
    folder = f"cases/{case_id.replace('/', '--')}"
    defaults = {
        "status": Status.PASSED,
        "checks": [
            Check("outputs", Status.PASSED, 2.1e-7, 1.02e-4, "logits"),
            Check("gradients", Status.PASSED, 3e-6, 1.1e-4, "encoder.layer.0.attention.weight"),
            Check("finite", Status.PASSED, 0, 0),
            Check("learns", Status.PASSED, 0.41, 0.9, "held-out loss"),
            Check("recompiles", Status.SKIPPED, detail="Nothing compiles.", applicable=False),
        ],
        "parameters": {"seed": 0, "size": "tiny"},
        "packages": {"torch": "2.9.0", "transformers": "5.27.1", "numpy": "2.3.0"},
        "python": "3.11.7",
        "scope": Scope("tiny", "random"),
        "timing": Timing([4.1, 3.9, *[0.05, 0.06] * 6], 2, 7.9, 0.055, 0.01, 145.5, 600 * 2**20),
        "report": f"{folder}/report.html",
        "notebook": f"{folder}/notebook.ipynb",
        "log": f"{folder}/log.txt",
        "rerun": f"kit run {case_id}",
        "seconds": 12.3,
    }
    return CaseResult(case_id, **defaults | fields)


def failed(case_id="llama/xla-cpu@xla", where="model.embed_tokens.weight"):
    case = passed(case_id, status=Status.FAILED, reason="gradients: 0.69 against 1e-4")
    findings = [Finding(where, 0.69, 1e-4)]
    case.checks[1] = Check("gradients", Status.FAILED, 0.69, 1e-4, where, "Far off.", findings)
    return case


def known(case_id="resnet/xla-cpu@xla"):
    case = passed(case_id, status=Status.KNOWN, reason=FAULT.title, known=[FAULT])
    findings = [Finding("bn.running_var", 0.003, 1e-4, known=FAULT.id)]
    case.checks.append(Check("buffers", Status.KNOWN, 0.003, 1e-4, "bn.running_var", "", findings))
    return case


def crashed(case_id="sd2/xla-cpu@xla"):
    return passed(case_id, status=Status.ERROR, reason="The kernel died of SIGSEGV.", timing=None)


def skipped(case_id="bert/cuda@stock"):
    return CaseResult(case_id, Status.SKIPPED, "No CUDA device was found.")


def run_of(*cases, **fields):
    defaults = {
        "kit_version": "0.1.0",
        "started": "2026-12-01T03:00:00+00:00",
        "seconds": 200.0,
        "command": "kit run",
        "machine": {"platform": "Linux x86_64"},
    }
    return RunResult(cases=list(cases), **defaults | fields)


def mixed_run():
    moved = [MovedPackage("transformers", "5.27.1", "5.28.0.dev0", "commit 0a1b2c3")]
    bf16 = Scope("tiny", "random", ["bf16 shows only gross faults."])
    return run_of(
        passed(),
        passed("bert/xla-cpu@xla", moved=moved, warnings=["A known fault did not show."]),
        passed("llama+bf16/cpu@stock", scope=bf16, workarounds=["Tied the weights again."]),
        failed(),
        failed("llama+bf16/xla-cpu@xla"),
        known(),
        crashed(),
        skipped(),
    )


def large_run(workloads):
    """Ten columns, with some of every status."""
    columns = [f"{device}@stack-{n}" for device in ("cpu", "xla-cpu") for n in range(5)]
    ids = [f"model-{row:03}/{column}" for row in range(workloads) for column in columns]
    makers = {7: failed, 18: known, 31: crashed, 40: skipped}
    return run_of(*(makers.get(n % 47, passed)(case_id) for n, case_id in enumerate(ids)))


def notebook_with(*outputs, source="loss = train()"):
    cell = new_code_cell(source, execution_count=1, outputs=list(outputs))
    return new_notebook(cells=[new_markdown_cell("# Does it train?"), cell])


def html_output(html):
    return new_output("display_data", {"text/html": html, "text/plain": "a table"})


def write_case(case, folder, notebook=None, log="the last line\n"):
    (folder / case.log).parent.mkdir(parents=True, exist_ok=True)
    (folder / case.log).write_text(log, encoding="utf-8")
    nbformat.write(notebook or notebook_with(), folder / case.notebook)
    write_case_page(case, folder)
    return folder / case.report


def write_run(run, folder):
    for case in run.cases:
        if case.report:
            write_case(case, folder)
    write_reports(run, folder)
    return folder
