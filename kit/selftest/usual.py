"""A step through the kernels that most models meet, for `kit doctor`. Nothing is planted."""

from __future__ import annotations

import torch
import torch.nn.functional as F
from torch import Tensor, nn

import kit
from kit.devices import Device
from kit.records import write_record
from kit.results import Check, Finding, Status

# By name: the precision, and the kind of AdamW.
STEPS = {"float32-step": ("float32", "foreach"), "bf16-step": ("bf16", "fused")}
_WIDTH = 64  # of a head, which every fused kernel for attention takes


class _Block(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.embedding, self.rms_norm = nn.Embedding(32, 2 * _WIDTH), nn.RMSNorm(2 * _WIDTH)
        self.project = nn.Linear(2 * _WIDTH, 6 * _WIDTH)
        self.rest = nn.Sequential(
            nn.LayerNorm(2 * _WIDTH), nn.GELU(), nn.Dropout(0.1), nn.Linear(2 * _WIDTH, 32)
        )

    def forward(self, tokens: Tensor) -> Tensor:
        hidden = self.embedding(tokens)
        heads = self.project(self.rms_norm(hidden)).unflatten(-1, (6, _WIDTH)).transpose(1, 2)
        query, key, value = heads.chunk(3, 1)
        mixed = F.scaled_dot_product_attention(query, key, value, is_causal=True)
        logits: Tensor = self.rest(hidden + mixed.transpose(1, 2).flatten(2))
        return logits


def usual_step(device: Device, name: str) -> Check:
    """Train attention, two norms and dropout under one of `STEPS`, and give one verdict.

    checks = [usual_step(device, name) for name in STEPS]
    """
    write_record("progress", f"Trying the adapter: {name}")
    precision, kind = STEPS[name]
    device.seed(0)
    model = device.prepare_model(_Block())
    if kind == "fused" and not _has_fused_optimizer(device):
        kind = "plain"
    optimizer = torch.optim.AdamW(
        model.parameters(), foreach=kind == "foreach", fused=kind == "fused"
    )
    with kit.watch(device=device, checked_steps=1) as run:
        for tokens in map(device.prepare_batch, torch.randint(32, (2, 4, 17))):
            with device.autocast(precision):
                logits = model(tokens[:, :-1])
            device.backward(F.cross_entropy(logits.float().flatten(0, 1), tokens[:, 1:].flatten()))
            device.step(optimizer)
            device.synchronize()
    what = f"Attention, norms, dropout and a {kind} AdamW, in {precision}"
    wrong = [c for c in run.checks.values() if c.status in (Status.FAILED, Status.ERROR)]
    if not wrong:
        status = Status.PASSED if run else Status.ERROR
        return Check(name, status, detail=f"{what}. {run.error or 'They match float64.'}")
    first = min(wrong, key=lambda check: check.status is not Status.FAILED)
    findings = [
        Finding(f"{c.name}: {f.where}", f.measured, f.limit, f.evidence, detail=f.detail)
        for c in wrong
        for f in c.findings
    ]
    place, detail = f"{first.name}: {first.where}", f"{what}. {first.detail}"
    return Check(name, first.status, first.measured, first.limit, place, detail, findings)


def _has_fused_optimizer(device: Device) -> bool:
    weight = device.prepare_batch(torch.zeros(1))
    weight.grad = torch.zeros_like(weight)
    try:
        torch.optim.AdamW([weight], fused=True).step()
    except RuntimeError:
        return False
    return True
