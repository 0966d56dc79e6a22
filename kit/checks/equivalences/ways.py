"""Ways to run a model, and to change it first.

A script for a library's tracker is made of this source, so each function needs only torch, the
libraries that it imports itself, and the others here.
"""

from __future__ import annotations

import copy
import tempfile
from typing import Any

import torch

from kit.private.torch import BatchNorm, current_graph_task_id


def called(model: Any, inputs: Any) -> Any:
    """Return the model's results by name. A user's own may return a tuple, or one tensor."""
    result = model(**inputs)
    if hasattr(result, "items"):
        return dict(result.items())
    parts = result if isinstance(result, tuple | list) else [result]
    tensors = [part for part in parts if torch.is_tensor(part)]
    losses, outputs = [t for t in tensors if not t.dim()], [t for t in tensors if t.dim()]
    return dict(zip(["loss"], losses, strict=False)) | dict(zip(["logits"], outputs, strict=False))


def forward(model: Any, inputs: Any, spans: Any = (), backward: bool = False) -> Any:
    """Return the main outputs, at each (row, start, stop) if any are given."""
    with torch.set_grad_enabled(backward):
        result = called(model, inputs)
    found = {k: v for k, v in result.items() if torch.is_tensor(v) and v.is_floating_point()}
    groups = [["logits"], ["start_logits", "end_logits"], ["text_embeds", "image_embeds"]]
    usual = next((names for names in groups if found.keys() >= {*names}), None)
    found = {name: found[name] for name in usual or [k for k, v in found.items() if v.dim()][:1]}
    if spans:
        found = {k: v if v.dim() > 1 else v[:, None] for k, v in found.items()}
        found = {k: torch.cat([v[row, a:b] for row, a, b in spans]) for k, v in found.items()}
    if not (backward and found):
        return found
    flat = torch.cat([value.flatten() for value in found.values()]).clamp(-1e4, 1e4)
    weights = torch.arange(len(flat), device="cpu") * 7919 % 101 - 50  # alike in any precision
    return found | gradients(model, (flat * weights.to(flat)).mean())


def gradients(model: Any, loss: Any) -> Any:
    loss.backward()
    assert any(w.grad is not None for w in model.parameters()), "No gradient reaches the model."
    return {f"gradient of {n}": w.grad for n, w in model.named_parameters() if w.grad is not None}


def trained(model: Any, inputs: Any) -> Any:
    """Return loss and gradients in training mode, the only one that checkpoints layers."""
    loss = called(model.train(), inputs).get("loss") if "labels" in inputs else None
    if loss is None:
        return forward(model.train(), inputs, backward=True)
    return {"loss": loss.mean()} | gradients(model, loss.mean())


def stepped(model: Any, inputs: Any) -> Any:
    """Return a step's results with no dropout, so that another device draws no other masks."""
    for module in model.modules():
        for name, value in vars(module).items():
            if isinstance(value, float) and (name == "p" or "drop" in name):
                setattr(module, name, 0.0)
    return trained(model, inputs) | dict(model.named_buffers())


def on_batch_statistics(model: Any) -> Any:
    """Put batch norms in training mode. Some devices have no backward pass for a frozen one."""
    for module in model.modules():
        if isinstance(module, BatchNorm):
            module.train()
    return model


def own_loss(model: Any, inputs: Any) -> Any:
    loss = called(on_batch_statistics(model), inputs)["loss"]
    return {"loss": loss} | gradients(model, loss)


def task_loss(model: Any, inputs: Any, task: str, shift: int = 0, balancing: float = 0) -> Any:
    """Return the task's loss by its formula, with the gradients.

    `shift` is how far ahead each position predicts. `balancing` weighs a router's own loss.
    """
    functional: Any = torch.nn.functional
    result = called(on_batch_statistics(model), inputs)
    logits, labels = result.get("logits"), inputs.get("labels")
    if task == "regression":
        loss = functional.mse_loss(logits.squeeze(), labels.squeeze().to(logits))
    elif task == "several labels":
        loss = functional.binary_cross_entropy_with_logits(logits, labels.to(logits))
    elif task == "span":
        start = functional.cross_entropy(result["start_logits"], inputs["start_positions"])
        loss = (start + functional.cross_entropy(result["end_logits"], inputs["end_positions"])) / 2
    elif task == "pairs":
        scores = result["logits_per_text"]
        loss = -sum(scores.log_softmax(axis).diagonal().mean() for axis in (0, 1)) / 2
    elif task.startswith("CTC"):
        frames, lengths = [logits.shape[1]] * len(logits), (labels >= 0).sum(1).tolist()
        scores, blank = logits.log_softmax(-1).transpose(0, 1), model.config.pad_token_id
        reduction = task.removeprefix("CTC ")
        loss = functional.ctc_loss(scores, labels.clamp(min=0), frames, lengths, blank, reduction)
    else:
        if shift:
            logits, labels = logits[:, -labels.shape[1] : -shift], labels[:, shift:]
        loss = functional.cross_entropy(logits.flatten(0, -2), labels.flatten())
    if balancing and result.get("aux_loss") is not None:
        loss = loss + balancing * result["aux_loss"]
    return {"loss": loss} | gradients(model, loss)


def decoded(model: Any, inputs: Any, steps: Any, options: Any, earlier: Any = None) -> Any:
    """Return the logits that `generate` sees, while it is made to choose given tokens.

    Each step has the tokens on offer, their scores, and the rows to read. The cache begins with
    that of the inputs `earlier`.
    """
    from transformers import LogitsProcessorList

    options = {"do_sample": False, "num_beams": 1, "num_return_sequences": 1} | options
    options |= {"use_cache": True, "return_dict_in_generate": True, "output_logits": True}
    if earlier:
        first = model.generate(**earlier, **options, max_new_tokens=1)
        name = "cache" if "cache" in dict(first) else "past_key_values"
        options |= {name: first[name], "cache_implementation": None}
    offers = iter(steps)

    def choose(_ids: Any, scores: Any) -> Any:
        tokens, worth, _ = next(offers)
        return torch.full_like(scores, -1e9).scatter(1, tokens, worth.to(scores))

    chosen = {"logits_processor": LogitsProcessorList([choose]), "max_new_tokens": len(steps)}
    seen = model.generate(**inputs, **options, **chosen).logits
    read = [logits[rows] for logits, (_, _, rows) in zip(seen, steps, strict=True)]
    return {"logits": torch.stack(read, 1).flatten(0, 1)}


def stored(model: Any, inputs: Any, with_trainability: bool = False) -> Any:
    """Return the outputs, and all that must come back bit for bit."""
    found = {f"stored {name}": t for name, t in model.state_dict().items() if torch.is_tensor(t)}
    named = sorted(model.named_parameters(remove_duplicate=False), key=lambda item: item[0])
    for name, weight in named:
        found[f"stored ties of {name}"] = torch.tensor(sum(weight is w for _, w in named))
        if with_trainability:
            found[f"stored trainability of {name}"] = torch.tensor(int(weight.requires_grad))
    return found | forward(model, inputs)


def switched(model: Any, attention: str) -> Any:
    if hasattr(model, "set_attn_processor"):
        from diffusers.models.attention_processor import AttnProcessor

        model.set_attn_processor(AttnProcessor())
    else:
        model.set_attn_implementation(attention)
    return model


def rebuilt(model: Any, attention: str | None) -> Any:
    """Build the model anew from its configuration, as users ask for a kind of attention."""
    config = copy.deepcopy(model.config)
    other = type(model)._from_config(config, attn_implementation=attention).float()
    other.load_state_dict(model.state_dict())
    for old, new in zip(model.parameters(), other.parameters(), strict=True):
        new.requires_grad_(old.requires_grad)
    return rounded_as(model, other)


def rounded_as(model: Any, other: Any) -> Any:
    """Round `other`'s buffers as `model.half()` has rounded those that are not saved."""
    olds = {name: buffer.cpu() for name, buffer in model.named_buffers()}
    for name, new in other.named_buffers():
        for short in (torch.bfloat16, torch.float16) if name in olds and not new.is_meta else ():
            if new.is_floating_point() and torch.equal(new.to(short).float(), olds[name].float()):
                new.data = olds[name].clone()
    return other


def checkpointed(model: Any, options: Any = None, function: Any = None) -> Any:
    if hasattr(model, "enable_gradient_checkpointing"):
        model.enable_gradient_checkpointing(*filter(None, [function]))
        return model
    owed: dict[Any, int] = {}

    def count(module: Any, _inputs: Any) -> None:
        is_again = current_graph_task_id() != -1
        owed[module] = owed.get(module, 0) + (-1 if is_again else 3)
        if owed[module] < 0:
            raise RecursionError("The backward pass runs a layer again and again.")

    def with_gradient(_module: Any, _inputs: Any, output: Any) -> Any:
        """Give a frozen layer's output a gradient, as peft does for reentrant checkpointing."""
        is_cut_off = torch.is_tensor(output) and not output.requires_grad
        if is_cut_off and output.is_floating_point():
            return output + output.new_zeros((), requires_grad=True)
        return output

    for module in model.modules():
        module.register_forward_pre_hook(count)
    model.gradient_checkpointing_enable(gradient_checkpointing_kwargs=options)
    if function:
        model._set_gradient_checkpointing(True, function)
    for module in model.modules():
        if (own := [*module.parameters(recurse=False)]) and not any(w.requires_grad for w in own):
            module.register_forward_hook(with_gradient)
    return model


def moved(model: Any, device: Any, dtype: Any = None) -> Any:
    """Move the model with its ties, which a plain move between devices may break."""
    weights = dict(model.named_parameters(remove_duplicate=False))
    shared: dict[int, Any] = {}
    torch.nn.Module.to(model, device, dtype)
    for name, weight in weights.items():
        owner, _, key = name.rpartition(".")
        first = shared.setdefault(id(weight), model.get_parameter(name))
        setattr(model.get_submodule(owner), key, first)
    return model


def saved(model: Any, from_host: bool = False, converted: bool = False) -> Any:
    """Save the model and return it. `converted` also saves PiSSA's as a plain LoRA."""
    model = moved(model, "cpu") if from_host else model
    with tempfile.TemporaryDirectory() as folder:
        model.save_pretrained(first := f"{folder}/first")
        settings = getattr(model, "peft_config", {}).values()
        # peft converts no adapter of a bare weight, as on fused experts.
        if converted and not any(getattr(s, "target_parameters", None) for s in settings):
            model.save_pretrained(folder, path_initial_model_for_weight_conversion=first)
    return model


def reloaded(model: Any, options: Any, from_host: bool = False) -> Any:
    model = moved(model, "cpu") if from_host else model
    with tempfile.TemporaryDirectory() as folder:
        model.save_pretrained(folder)
        if not hasattr(model, "peft_config"):
            # A copy, since loaded weights may only be a view of the file.
            return rounded_as(model, copy.deepcopy(type(model).from_pretrained(folder, **options)))
        for weight in (weight for weight in model.parameters() if weight.requires_grad):
            weight.data = torch.zeros_like(weight)  # so that only the file can bring it back
        for head in (m for m in model.modules() if hasattr(m, "original_module")):
            head.modules_to_save[model.active_adapter] = head.original_module  # as it was at first
        is_prompt = moved(model, "cpu").active_peft_config.is_prompt_learning
        active, kind, names = model.active_adapter, type(model), [*model.peft_config]
        base = model.get_base_model() if is_prompt else model.unload()
        paths = {name: folder if name == "default" else f"{folder}/{name}" for name in names}
        loaded = kind.from_pretrained(base, paths.pop(active), active, torch_device="cpu")
        for name, path in paths.items():
            loaded.load_adapter(path, name, torch_device="cpu")
        return loaded


def merged(model: Any) -> Any:
    return model.merge_and_unload()


def unmerged_again(model: Any) -> Any:
    model.merge_adapter()
    model.unmerge_adapter()
    return model


def adapted(model: Any, targets: Any = None, **options: Any) -> Any:
    """Put LoRA on `targets`, if any, and move it off zero, where it would hide any fault."""
    from peft import LoraConfig, get_peft_model

    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(0)
        if targets:
            lora = LoraConfig(r=4, lora_alpha=6, target_modules=targets, **options)
            model = get_peft_model(model, lora)
        named = model.named_parameters()
        seconds = [w for name, w in named if "lora_B" in name or "lora_embedding_A" in name]
        # One that training has left at zero gets no gradient, and stays there.
        for weight in (not targets and [w for w in seconds if w.any()]) or seconds:
            weight.data += 0.05 * torch.randn_like(weight)
    for settings in model.peft_config.values():
        if isinstance(getattr(settings, "init_lora_weights", None), str):
            settings.init_lora_weights = True  # or loading would take PiSSA's part out twice
    return model
