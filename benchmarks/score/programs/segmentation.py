"""Trains one of torchvision's segmentation heads on a small backbone, with ignored pixels."""

import argparse

import torch
from torch import nn
from torchvision.models import segmentation
from torchvision.models._utils import IntermediateLayerGetter
from torchvision.models.segmentation import deeplabv3, fcn
from torchvision.ops import Conv2dNormActivation

parser = argparse.ArgumentParser()
parser.add_argument("model")
parser.add_argument("--bf16", action="store_true")
args = parser.parse_args()
device = "cuda" if torch.cuda.is_available() else "cpu"
torch.manual_seed(0)

stages = nn.Sequential(
    *(Conv2dNormActivation(a, b, stride=2) for a, b in [(3, 16), (16, 32), (32, 32)])
)
if args.model == "lraspp":
    model = segmentation.LRASPP(
        IntermediateLayerGetter(stages, {"1": "low", "2": "high"}), 32, 32, 5
    )
else:
    backbone = IntermediateLayerGetter(stages, {"1": "aux", "2": "out"})
    if args.model == "fcn":
        model = segmentation.FCN(backbone, fcn.FCNHead(32, 5), fcn.FCNHead(32, 5))
    else:
        head = nn.Sequential(deeplabv3.ASPP(32, [1, 2, 3], 32), nn.Conv2d(32, 5, 1))
        model = segmentation.DeepLabV3(backbone, head, fcn.FCNHead(32, 5))
model.to(device)
optimizer = torch.optim.SGD(model.parameters(), 0.01, momentum=0.9)

for _ in range(12):
    images, masks = torch.randn(4, 3, 32, 32).to(device), torch.randint(5, (4, 32, 32)).to(device)
    masks[:, :2] = 255
    with torch.autocast(device, torch.bfloat16, enabled=args.bf16):
        losses = {
            name: nn.functional.cross_entropy(logits, masks, ignore_index=255)
            for name, logits in model(images).items()
        }
        loss = losses["out"] + 0.5 * losses.get("aux", 0)
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()
    print(f"loss {loss.item():.4f}")
