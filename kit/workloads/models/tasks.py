"""Which workload trains all of a model. An auto class gladly builds one half of it."""

from __future__ import annotations

import copy
import inspect
import re
from collections import Counter
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

import torch
import transformers

from kit.errors import InputError
from kit.replay.layers import stacks
from kit.workloads.models import building
from kit.workloads.models.plan import SizePlan
from kit.workloads.readers.hub import require_model

CONFIG, PIPELINE = "config.json", "model_index.json"
# How each kind of input shows: as an argument of `forward`, or as a part of a configuration.
_INPUTS = {
    "text": r"input_ids|text_config",
    "pictures": r"pixel_values\w*|\w+_patches|vision_config",
    "sound": r"\w*input_(features|values)|audio_config",
}


@dataclass(frozen=True)
class Task:
    workload: str
    noun: str
    feeds: str
    auto_classes: tuple[str, ...]

    def auto_class(self, config: Any) -> Any:
        """Return the auto class that builds this head, or None if transformers has none."""
        autos = (getattr(transformers, name) for name in self.auto_classes)
        return next((auto for auto in autos if _builds(auto, config)), None)


SPEECH = Task(
    "whisper", "a speech recogniser", "sound", ("AutoModelForSpeechSeq2Seq", "AutoModelForCTC")
)
SEQ2SEQ = Task("t5", "a sequence-to-sequence model", "text", ("AutoModelForSeq2SeqLM",))
IMAGES = Task("resnet", "an image classifier", "pictures", ("AutoModelForImageClassification",))
CLASSIFIER = Task("bert", "a sequence classifier", "text", ("AutoModelForSequenceClassification",))
CAUSAL = Task("llama", "a causal language model", "text", ("AutoModelForCausalLM",))
_TASKS = (SPEECH, SEQ2SEQ, IMAGES, CLASSIFIER, CAUSAL)


def require_suited(plan: SizePlan, task: Task) -> None:
    """Raise unless the weights can be had, and this task trains all of the model but its head."""
    if not plan.pretrained:
        return
    if _require_file(plan, CONFIG, PIPELINE) == PIPELINE:
        raise InputError(f"{plan.own.model} is a diffusion pipeline.", "Use the workload sd2.")
    if plan.own.model:
        config = building.load_config(plan)
        if obstacle := _obstacle(plan, config, task):
            raise InputError(
                f"This workload trains {task.noun}, and {plan.own.model} ({config.model_type}) "
                f"{obstacle}.",
                _advice(plan, config),
            )


def require_pipeline(plan: SizePlan) -> None:
    if _require_file(plan, PIPELINE, CONFIG) == CONFIG:
        cause = f"{plan.own.model} is no diffusion pipeline: it has no {PIPELINE}."
        try:
            config = building.load_config(plan)
        except InputError:  # one part of a pipeline, such as its UNet
            raise InputError(cause, "Name the folder that holds all of a pipeline.") from None
        raise InputError(cause, _advice(plan, config))


def _require_file(plan: SizePlan, wanted: str, other: str) -> str:
    """Return which of the two files the model has. With neither, raise about the wanted one."""
    try:
        require_model(str(plan.pretrained), wanted)
    except InputError as error:
        if plan.own.model:
            with suppress(InputError):
                require_model(str(plan.pretrained), other)
                return other
        raise error
    return wanted


def _obstacle(plan: SizePlan, config: Any, task: Task) -> str:
    """Return what keeps the task from training the whole model, if anything does."""
    if not (auto := task.auto_class(config)):
        return "has no such head"
    built = _on_meta(plan, auto, config)
    names = [*inspect.signature(built.forward).parameters]
    names += [name for name, part in vars(config).items() if hasattr(part, "model_type")]
    saved = _as_saved(plan, config) or built
    if dropped := _surplus(saved, built):
        return f"would lose its {dropped}"
    for kind, pattern in _INPUTS.items():
        if kind != task.feeds and any(re.fullmatch(pattern, name) for name in names):
            return f"also takes {kind}, so a part of it would never run"
    if lacking := _surplus(built, saved):
        return f"was saved without the {lacking} of one"
    return ""


def _advice(plan: SizePlan, config: Any) -> str:
    # A classifier and a language model may share a body. Then the saved head decides.
    def has_other_head(task: Task) -> bool:
        head = task.auto_class(config)._model_mapping.get(type(config), None)
        return getattr(head, "__name__", None) not in (config.architectures or [])

    for task in sorted((task for task in _TASKS if task.auto_class(config)), key=has_other_head):
        with suppress(Exception):  # a head that does not build is no advice
            if not _obstacle(plan, config, task):
                return f"Use the workload {task.workload}."
    return (
        f"No workload trains all of it. `kit run architectures -p types={config.model_type}` "
        "checks a tiny one, and `kit run SCRIPT.py` your own training of it."
    )


def _builds(auto: Any, config: Any) -> bool:
    return type(config) in auto._model_mapping or auto.__name__ in getattr(config, "auto_map", {})


def _on_meta(plan: SizePlan, auto: Any, config: Any) -> Any:
    with torch.device("meta"):  # from a copy, since a decoder's class rewrites its configuration
        return building.build_skeleton(auto, copy.deepcopy(config), plan)


def _as_saved(plan: SizePlan, config: Any) -> Any:
    """Build the class that the weights were saved from, or else the whole body, if known."""
    kind = getattr(transformers, (config.architectures or [""])[0], None)
    if getattr(kind, "config_class", None) is type(config) and kind:
        with torch.device("meta"):
            return kind(copy.deepcopy(config))
    body = transformers.AutoModel
    return _on_meta(plan, body, config) if _builds(body, config) else None


def _surplus(model: Any, other: Any) -> str:
    """Name a stack of layers that only the first model's body has. Names differ with the class."""
    ours, theirs = stacks(model.base_model), stacks(other.base_model)
    spare = Counter(map(len, ours.values())) - Counter(map(len, theirs.values()))
    names = [name for name, stack in ours.items() if len(stack) in spare]
    return min(names, key=lambda name: any(map(name.endswith, theirs)), default="")
