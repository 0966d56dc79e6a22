"""Trains a small network under one of torch's schedulers."""

import argparse

import torch
from torch import nn
from torch.optim import lr_scheduler as schedules
from torch.optim import swa_utils

parser = argparse.ArgumentParser()
parser.add_argument("scheduler")
parser.add_argument("--adamw", action="store_true")
parser.add_argument("--bf16", action="store_true")
args = parser.parse_args()
device = "cuda" if torch.cuda.is_available() else "cpu"
torch.manual_seed(0)

model = nn.Sequential(nn.Linear(16, 32), nn.SiLU(), nn.Linear(32, 4)).to(device)
if args.adamw:
    optimizer = torch.optim.AdamW(model.parameters(), 1e-2)
else:
    optimizer = torch.optim.SGD(model.parameters(), 0.1, momentum=0.9)


def phases():
    return [
        schedules.LinearLR(optimizer, 0.01, total_iters=2),
        schedules.ExponentialLR(optimizer, 0.9),
    ]


OPTIONS = {
    "LambdaLR": lambda: [lambda step: min(step / 4, 1)],
    "MultiplicativeLR": lambda: [lambda step: 0.9],
    "StepLR": lambda: [2, 0.5],
    "MultiStepLR": lambda: [[1, 6]],
    "ExponentialLR": lambda: [0.8],
    "CosineAnnealingLR": lambda: [14],
    "CosineAnnealingWarmRestarts": lambda: [2, 2],
    "PolynomialLR": lambda: [14, 2],
    "CyclicLR": lambda: [1e-3, 0.1, 3],
    "OneCycleLR": lambda: [0.05, 15],
    "SequentialLR": lambda: [phases(), [2]],
    "ReduceLROnPlateau": lambda: ["min", 0.5, 0],
}
if args.scheduler == "ChainedScheduler":
    scheduler = schedules.ChainedScheduler(phases())
elif args.scheduler == "SWALR":
    scheduler = swa_utils.SWALR(optimizer, 0.01, 5)
else:
    scheduler = getattr(schedules, args.scheduler)(optimizer, *OPTIONS.get(args.scheduler, list)())

for _ in range(14):
    inputs = torch.randn(16, 16).to(device)
    with torch.autocast(device, torch.bfloat16, enabled=args.bf16):
        loss = nn.functional.cross_entropy(model(inputs), inputs[:, :4].argmax(1))
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()
    print(f"loss {loss.item():.4f}")
    scheduler.step(*[loss.item()] * (args.scheduler == "ReduceLROnPlateau"))
