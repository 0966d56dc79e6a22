"""Trains a small network with an optimizer, named by its class or as timm:NAME."""

import argparse
import ast
import pkgutil

import torch
from torch import nn

parser = argparse.ArgumentParser()
parser.add_argument("optimizer")
parser.add_argument("options", nargs="*", help="such as lr=0.01")
parser.add_argument("--matrices", action="store_true", help="AdamW takes all but the matrices")
parser.add_argument("--bf16", action="store_true")
args = parser.parse_args()
device = "cuda" if torch.cuda.is_available() else "cpu"
torch.manual_seed(0)

options = {name: ast.literal_eval(value) for name, value in (o.split("=") for o in args.options)}
# Large enough for the low-bit optimizers, which keep small tensors' state in float32.
model = nn.Sequential(nn.Linear(64, 128), nn.LayerNorm(128), nn.GELU(), nn.Linear(128, 10)).to(
    device
)
weights, others = list(model.parameters()), []
if args.matrices:
    others = [torch.optim.AdamW([w for w in weights if w.ndim < 2], 1e-3)]
    weights = [w for w in weights if w.ndim == 2]
if args.optimizer.startswith("timm:"):
    from timm.optim import create_optimizer_v2

    optimizer = create_optimizer_v2(
        model, args.optimizer[5:], **{"lr": 1e-3, "weight_decay": 0.01} | options
    )
else:
    optimizer = pkgutil.resolve_name(args.optimizer)(weights, **options)
if args.optimizer.startswith("schedulefree"):
    optimizer.train()

for _ in range(14):
    inputs = torch.randn(16, 64).to(device)
    with torch.autocast(device, torch.bfloat16, enabled=args.bf16):
        loss = nn.functional.cross_entropy(model(inputs), inputs[:, :10].argmax(1))
    loss.backward(create_graph=getattr(optimizer, "is_second_order", False))
    for each in (optimizer, *others):
        each.step()
        each.zero_grad()
    print(f"loss {loss.item():.4f}")
