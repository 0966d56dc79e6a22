"""The user's own `TrainingArguments`: which of them the checks can run under."""

from __future__ import annotations

import dataclasses
from collections.abc import Mapping
from fnmatch import fnmatchcase
from typing import Any

from transformers import TrainingArguments

from kit.errors import unknown_name
from kit.results import Scope

# Where and when a run logs, saves, evaluates and uploads. A check must do none of that its way.
_HOUSEKEEPING = """
    output_dir overwrite_output_dir run_name report_to disable_tqdm logging_* save_strategy
    save_steps save_total_limit *eval* do_* load_best_model_at_end metric_for_best_model
    greater_is_better push_to_hub* hub_* resume_from_checkpoint
"""
# The checks set these, or the plain float64 loop on one device could not repeat them.
_UNCOVERED = """
    seed learning_rate adam_epsilon max_steps num_train_epochs per_device_train_batch_size
    auto_find_batch_size gradient_accumulation_steps dataloader_num_workers dataloader_drop_last
    dataloader_prefetch_factor dataloader_persistent_workers bf16 fp16* tf32 label_smoothing_factor
    neftune_noise_alpha deepspeed fsdp* use_cpu no_cuda
"""
_NOT_IN_SGD = "optim* adam_* weight_decay max_grad_norm lr_scheduler_* warmup_*"


def usable_arguments(arguments: Mapping[str, Any], scope: Scope) -> dict[str, Any]:
    """Those that every run may get. `scope` is told what the verdict does not cover."""
    valid = [field.name for field in dataclasses.fields(TrainingArguments) if field.init]
    for name in (name for name in arguments if name not in valid):
        raise unknown_name("training argument", name, valid)
    usable = {k: v for k, v in arguments.items() if not _among(k, _HOUSEKEEPING + _UNCOVERED)}
    notes = {
        "Not covered, of training_args": [name for name in arguments if _among(name, _UNCOVERED)],
        "Covered only by gradients, updates and resume": [
            name for name in usable if _among(name, _NOT_IN_SGD)
        ],
    }
    caveats = [f"{title}: {', '.join(names)}." for title, names in notes.items() if names]
    scope.caveats = list(dict.fromkeys(scope.caveats + caveats))
    return usable


def _among(name: str, patterns: str) -> bool:
    return any(fnmatchcase(name, pattern) for pattern in patterns.split())
