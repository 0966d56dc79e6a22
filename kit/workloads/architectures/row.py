"""One architecture's row: each of its models takes a step, and then the equivalences."""

from __future__ import annotations

from collections import Counter, defaultdict
from dataclasses import replace

from kit.checks.equivalences.script import reproducer
from kit.checks.equivalences.subject import Subject, plain_subject
from kit.checks.equivalences.verdict import EQUIVALENCES, Failure, PairResults, examine
from kit.errors import InputError, unknown_name
from kit.results import NOT_COMPARED, Check, Status, share_of_limit
from kit.workloads.architectures.stepping import Step
from kit.workloads.models import tiny
from kit.workloads.sweep.columns import joined
from kit.workloads.sweep.messages import RUNS, SweepRequest
from kit.workloads.sweep.rows import RowProcess

POPULAR = "popular"
# What the libraries load only on first use, and so would again in every row.
LATE_IMPORTS = (
    "transformers.modeling_utils", "transformers.generation.utils", "transformers.masking_utils",
    "transformers.modeling_layers", "transformers.processing_utils", "peft", "torch._dynamo",
    "torch._meta_registrations", "torch.utils.checkpoint", "safetensors.torch",
)  # fmt: skip
# A classifier shares all else with the main head.
_OF_A_CLASSIFIER = ("padding", "loss")


def select(types: str | None) -> tuple[list[str], list[str]]:
    """Return the types to run, and those among them that were asked for by name."""
    known = tiny.model_types()
    if types is None:
        return known, []
    spellings = {name.lower().replace("_", "-"): name for name in [*known, POPULAR]}
    asked = []
    for word in types.replace(",", " ").split():
        if (name := spellings.get(word.lower().replace("_", "-"))) is None:
            error = unknown_name("model type", word, known)
            hint = error.remedy.partition("Valid:")[0]
            raise InputError(error.cause, f"{hint}It must have a head and a loss in this stack.")
        asked.append(name)
    if not asked:
        raise InputError("types names no model type.", "Example: -p types=llama,t5,vit")
    named = [name for name in dict.fromkeys(asked) if name != POPULAR]
    popular = [name for name in tiny.POPULAR if name in known] if POPULAR in asked else []
    return list(dict.fromkeys(named + popular)), named


class Row(RowProcess):
    def __init__(self, request: SweepRequest, name: str) -> None:
        super().__init__(request, name)
        self.steps: dict[str, list[Check]] = defaultdict(list)
        self.outcomes: dict[str, PairResults] = {}
        self.unbuilt: list[str] = []

    def examine(self) -> None:
        built = self._build()
        self.row.unbuilt = "" if built else " ".join(self.unbuilt)
        for number, (head, plain, switched) in enumerate(built):
            self.row.classes.append(head.name)
            if not self._step(plain):
                continue
            is_extra = number > 0 and "classifier" in head.kind
            for name in _OF_A_CLASSIFIER if is_extra else EQUIVALENCES:
                self._keep(name)
                found = self._examine(name, plain, gets_adapter=not number)
                self._add(found, plain)
                if switched and (found.findings or name == "attention") and name != "merge":
                    self._add_switched(name, head, switched, is_news=not found.failing)
        self._keep("")

    def _build(self) -> list[tuple[tiny.Head, tiny.Specimen, tiny.Specimen | None]]:
        """Build all its models first, so that whatever ends the process later is not building."""
        built = []
        for number, head in enumerate(tiny.heads(self.name)):
            self.row.kind = self.row.kind or head.kind
            try:
                plain = tiny.build(self.name, head, seed=self.request.seed)
            except tiny.UnbuiltError as error:
                self.unbuilt.append(f"{head.name}: {error}")
                continue
            wanted = (
                not self.device.is_lazy if self.request.switches is None else self.request.switches
            )
            is_turned = wanted and not number
            switched = (
                tiny.build_switched(self.name, head, self.request.seed) if is_turned else None
            )
            built.append((head, plain, switched))
        return built

    def _step(self, specimen: tiny.Specimen) -> bool:
        """Check one step, and return whether the device runs it at all."""
        step, row = Step(specimen, self.device, self.request), self.row
        self._keep(RUNS)
        for check in step.checks():
            if check.where or check.status is Status.ERROR:
                check.where = f"{self._label(specimen)}, {check.where or 'a step'}"
            for finding in check.findings:
                finding.where = f"{self._label(specimen)}, {finding.where}"
            self.steps[check.name].append(check)
            self._keep(RUNS)
            if check.status is Status.FAILED and (failure := step.failure(check)):
                self._offer(check.name, check.detail, failure, specimen, against_float64=True)
        if step.operator_script:
            self.write_script("operators", step.operator_script)
        row.fallbacks = dict(Counter(row.fallbacks) + step.fallbacks)
        row.blocked_by = sorted({*row.blocked_by, *step.blocked_by})
        return self.steps[RUNS][-1].status is Status.PASSED

    def _label(self, specimen: tiny.Specimen) -> str:
        switches = [*specimen.switches]
        changed = (
            f" with {switches[0] if len(switches) == 1 else 'all switches'}" if switches else ""
        )
        return f"{self.name}: {type(specimen.model).__name__}{changed}"

    def _examine(
        self, name: str, specimen: tiny.Specimen, gets_adapter: bool = False
    ) -> PairResults:
        subject: Subject = plain_subject(specimen.model, specimen.batch, self.device)
        label = self._label(specimen)
        subject = replace(subject, label=label, gets_adapter=gets_adapter, is_as_built=True)
        found = examine(name, subject)
        self.row.tokens_per_second = self.row.tokens_per_second or subject.tokens_per_second
        return found

    def _add_switched(
        self, name: str, head: tiny.Head, switched: tiny.Specimen, is_news: bool
    ) -> None:
        """Check the model with all switches, and put a new fault down to each that brings it."""
        found = self._examine(name, switched)
        culprits = []
        for switch in switched.switches if found.failing and is_news else ():
            try:
                one = tiny.build(self.name, head, [switch], self.request.seed)
            except tiny.UnbuiltError:
                continue
            if (alone := self._examine(name, one)).failing:
                culprits.append((alone, one))
        for outcome, specimen in culprits or [(found, switched)]:
            self._add(outcome, specimen)

    def _add(self, found: PairResults, specimen: tiny.Specimen) -> None:
        self.outcomes.setdefault(found.name, PairResults(found.name)).add(found)
        wrong = [finding for finding in found.findings if share_of_limit(finding) > 1]
        for finding, failure in zip(wrong, found.failing, strict=True):
            self._offer(found.name, f"{finding.where}. {finding.detail}", failure, specimen)

    def _offer(
        self, name: str, title: str, failure: Failure, specimen: tiny.Specimen,
        against_float64: bool = False,
    ) -> None:  # fmt: skip
        if name not in self.row.reproducers:
            model, source = specimen.model, specimen.source
            self.write_script(
                name, reproducer(title, failure, model, source, self.device, against_float64)
            )

    def _keep(self, doing: str) -> None:
        checks = [joined(name, parts) for name, parts in self.steps.items()]
        self.row.checks = checks + [outcome.check() for outcome in self.outcomes.values()]
        for check in (check for check in checks if check.name == RUNS and self.unbuilt):
            check.detail += f" The kit could not build {' '.join(self.unbuilt)}"
            check.evidence = {NOT_COMPARED: len(self.unbuilt)}
        self.save(doing)
