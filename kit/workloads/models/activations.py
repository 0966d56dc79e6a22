"""How much a backward pass keeps, from a forward pass on tensors that have shapes and no data."""

from __future__ import annotations

from contextlib import nullcontext
from typing import Any

import torch
from torch import nn
from torch.nn.attention import SDPBackend, sdpa_kernel

from kit.private.torch import FakeTensorMode
from kit.tensors import named_tensors
from kit.workloads.models.plan import SizePlan


def activations(skeleton: nn.Module, plan: SizePlan, attention: str = "sdpa") -> int:
    """Count the numbers that one batch holds at once on the CPU, or 0 if it needs real data."""
    model: Any = getattr(skeleton, "unet", skeleton).eval()
    saved: list[torch.Tensor] = []
    keeping = torch.autograd.graph.saved_tensors_hooks(saved.append, lambda _: torch.empty(0))
    # Eager attention keeps a score for each pair of tokens, as the math kernel does.
    kernel = sdpa_kernel(SDPBackend.MATH) if attention == "eager" else nullcontext()
    try:
        with FakeTensorMode(allow_non_fake_inputs=True), keeping, kernel:
            state = {
                name: torch.empty(tensor.shape, dtype=tensor.dtype).requires_grad_(
                    tensor.requires_grad
                )
                for name, tensor in (*model.named_parameters(), *model.named_buffers())
            }
            output = torch.func.functional_call(model, state, (), _inputs(skeleton, plan))
    except Exception:  # such as a router, whose shapes follow its values
        return 0
    weights = _sizes(list(state.values()))
    kept = [size for storage, size in _sizes(saved).items() if storage not in weights]
    logits = next(tensor for _, tensor in named_tensors(output)).numel()
    # The loss keeps the logits and their softmax. Two gradients of a tensor are in flight at once.
    return sum(kept) + 2 * logits + 2 * max([*kept, logits])


def _sizes(tensors: list[torch.Tensor]) -> dict[int, int]:
    """Return the elements in each storage, so that a view counts once."""
    return {
        tensor.untyped_storage()._cdata: tensor.untyped_storage().nbytes() // tensor.element_size()
        for tensor in tensors
    }


def _inputs(model: Any, plan: SizePlan) -> dict[str, torch.Tensor]:
    rows, length = plan.batch_size, plan.length
    if hasattr(model, "unet"):
        unet, text = model.unet.config, model.text_encoder.config
        side = length // 2 ** (len(model.vae.config.block_out_channels) - 1)
        prompts = torch.empty(rows, text.max_position_embeddings, text.hidden_size)
        latents = torch.empty(rows, unet.in_channels, side, side)
        return {"sample": latents, "timestep": torch.empty(rows), "encoder_hidden_states": prompts}
    config, name = model.config, model.main_input_name
    inputs = tokens = torch.zeros(rows, length, dtype=torch.long)
    if name == "pixel_values":
        inputs = torch.empty(rows, getattr(config, "num_channels", 3), length, length)
    elif name == "input_features":
        inputs = torch.empty(rows, config.num_mel_bins, 2 * config.max_source_positions)
    return {name: inputs} | ({"decoder_input_ids": tokens} if config.is_encoder_decoder else {})
