"""Trains a model of timm, by name or class. Words such as depth=2 go to its constructor."""

import argparse

import timm
import torch
from timm.optim import create_optimizer_v2
from timm.utils import ParseKwargs

parser = argparse.ArgumentParser()
parser.add_argument("model")
parser.add_argument("options", nargs="*", default=[], action=ParseKwargs)
parser.add_argument("--size", type=int, default=32)
parser.add_argument("--opt", default="adamw")
parser.add_argument("--pretrained", help="the weights' name on the hub")
parser.add_argument("--bf16", action="store_true")
args = parser.parse_args()
device = "cuda" if torch.cuda.is_available() else "cpu"
torch.manual_seed(0)

if args.model[0].isupper():
    model = getattr(timm.models, args.model)(num_classes=10, **args.options)
else:
    name = f"hf-hub:{args.pretrained}" if args.pretrained else args.model
    model = timm.create_model(name, bool(args.pretrained), num_classes=10, **args.options)
model.to(device)
optimizer = create_optimizer_v2(model, args.opt, lr=1e-3, weight_decay=0.01)

for _ in range(12):
    images, labels = (
        torch.randn(4, 3, args.size, args.size).to(device),
        torch.randint(10, (4,)).to(device),
    )
    with torch.autocast(device, torch.bfloat16, enabled=args.bf16):
        loss = torch.nn.functional.cross_entropy(model(images), labels)
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()
    print(f"loss {loss.item():.4f}")
