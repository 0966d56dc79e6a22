"""Has accelerate give the Trainer the DeepSpeed or FSDP that it was asked for."""

from __future__ import annotations

import os
from typing import Any

from accelerate import DistributedType
from accelerate.state import PartialState

from kit.devices import Device
from kit.errors import InputError
from kit.private.accelerate import reset_state


def state_settings(device: Device, given: dict[str, Any]) -> dict[str, Any]:
    """Set accelerate up for the next Trainer, and return the further settings that it needs."""
    name = "DeepSpeed" if given.get("deepspeed") else "FSDP" if given.get("fsdp") else ""
    if not (name and device.trainer_arguments().get("use_cpu")):
        return {}
    device.report_workaround(
        f"accelerate's state is set up for {name} before the Trainer's arguments are made. On "
        f"the CPU, it would otherwise drop {name} without a word, as it does in your own job there."
    )
    reset_state(reset_partial_state=True)  # as TrainingArguments would
    if name == "DeepSpeed":
        os.environ.update(ACCELERATE_USE_DEEPSPEED="true", ACCELERATE_TORCH_DEVICE="cpu")
        PartialState(backend=device.process_group_backend)
    else:
        # It goes on to FSDP only from the type of an accelerator. The device stays the CPU.
        PartialState(cpu=True).distributed_type = DistributedType.MULTI_GPU
    config = dict(given.get("accelerator_config") or {})
    return {"accelerator_config": config | {"use_configured_state": True}}


def refuse_fsdp1(trainer: Any) -> None:
    plugin = getattr(trainer.accelerator.state, "fsdp_plugin", None)
    if plugin and getattr(plugin, "fsdp_version", 1) == 1:
        raise InputError(
            "This Trainer would use FSDP1, whose flattened weights the kit cannot follow.",
            'Ask for FSDP2: "fsdp_config": {"version": 2} in transformers 5.',
        )
