"""The kit's own words, as the pages explain them."""

from kit.results import Status

TERMS = {
    "case": "One workload on one device with one stack, named WORKLOAD/DEVICE@STACK.",
    "workload": "A notebook or script that trains a model. After a + comes its variant, as bf16.",
    "stack": "A named set of Python packages, each pinned to one version.",
    "run": "The cases of one kit run command. A merged report holds several runs.",
    "check": "One measurement of a case. It passes while it is at most its limit.",
    "reference": "The same step, repeated on the CPU in float64. It counts as the truth.",
    "noise": (
        "How far rounding alone moves a result: the CPU’s own error at the case’s precision. "
        "Limits allow a few times as much."
    ),
    "margin": "The measurement as a share of its limit, which the logarithmic bar marks.",
    "finding": "One place, such as a tensor or an operator, at which a check is wrong.",
    "allowed": "A finding that you declared as intended, with --allow or in pyproject.toml.",
    "not judged": "A check that applies, and that the kit could not measure here.",
    "off": "A check that a parameter turns on.",
    "does not apply": "A check for which this model or device has nothing to measure.",
    "size": "Which model a workload trains: tiny, small or full. A verdict covers only that one.",
    "fallback": "An operator that the device handed to the CPU.",
    "workaround": "What the kit did to get past a fault or a gap in a library.",
    "override": "An option, such as --with or --upgrade, that moves a package off its pin.",
    "sweep": "A case that checks many architectures or operators, each in a row of its own.",
    "baseline": "The old run’s result of the same case.",
    "worse": "Newly wrong, more wrong, slower, or no longer measured.",
    "old failure": "Wrong in both runs, in the same way.",
    "flaky": "Right on some nights and wrong on others, with no change on record to explain it.",
    "bisect": "A search between a good and a bad set of packages for the change that broke a case.",
    "trial": "One run of the case, with some packages taken from the bad end.",
    "culprit": "A package whose change the trials show to cause the failure.",
    "suspect": "A package that the trials could not rule out.",
}

STATUSES = {
    Status.FAILED: "A check was measured, and is wrong.",
    Status.ERROR: "It could not complete: a crash, a hang or a failed install.",
    Status.UNVALIDATED: "It was asked for, and no check was judged.",
    Status.KNOWN: "Wrong only by a documented fault of a released package. Not a pass.",
    Status.PASSED: "It completed, and no check was beyond its limit, unless that was allowed.",
    Status.SKIPPED: "Nothing was measured, for the reason given.",
}
