"""A job that runs until it is ended, or for --steps. Under torchrun it uses DDP."""

import argparse
import hashlib
import itertools
import os
import signal
import sys

import torch
from torch import nn

parser = argparse.ArgumentParser()
parser.add_argument("--steps", type=int)
parser.add_argument("--drift-at", type=int, help="the step at which rank 1 flips a bit")
parser.add_argument("--exit", type=int, default=0)
parser.add_argument("--compile", action="store_true")
args = parser.parse_args()
signal.signal(signal.SIGTERM, lambda *_: sys.exit(print("saved")))

torch.manual_seed(0)
model = plain = nn.Sequential(nn.Linear(8, 16), nn.GELU(), nn.Dropout(), nn.Linear(16, 1))
if "RANK" in os.environ:
    torch.distributed.init_process_group("gloo")
    model = nn.parallel.DistributedDataParallel(model)
if args.compile:
    model = torch.compile(model, backend="aot_eager")
optimizer = torch.optim.AdamW(model.parameters())
for step in itertools.islice(itertools.count(1), args.steps):
    model(torch.randn(4, 8)).square().mean().backward()
    optimizer.step()
    optimizer.zero_grad()
    if step == args.drift_at and os.environ["RANK"] == "1":
        plain[0].weight.data.view(torch.int32)[0, 0] ^= 1 << 12
graphs = torch._dynamo.utils.counters["stats"]["unique_graphs"]
print(hashlib.sha1(str([w.tolist() for w in plain.parameters()]).encode()).hexdigest(), graphs)
sys.exit(args.exit)
