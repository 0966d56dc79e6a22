"""Trains one of torchvision's video classifiers, cut short, or its optical flow model."""

import argparse

import torch
from torch import nn
from torchvision.models import optical_flow, video
from torchvision.models.video import mvit, resnet

parser = argparse.ArgumentParser()
parser.add_argument("model")
parser.add_argument("--frames", type=int, default=4)
parser.add_argument("--bf16", action="store_true")
args = parser.parse_args()
device = "cuda" if torch.cuda.is_available() else "cpu"
torch.manual_seed(0)


def video_resnet(convolutions, stem):
    model = video.VideoResNet(resnet.BasicBlock, convolutions * 2, [1, 1, 1, 1], stem)
    model.layer3, model.layer4, model.fc = nn.Identity(), nn.Identity(), nn.Linear(128, 5)
    return model


def s3d():
    model = video.S3D()
    model.features, model.avgpool = model.features[:6], nn.AdaptiveAvgPool3d(1)
    model.classifier[1] = nn.Conv3d(256, 5, 1)
    return model


def small_mvit(is_v2):
    blocks = [
        mvit.MSBlockConfig(1, 16, 32, [3, 3, 3], [3, 3, 3], [1, 1, 1], [1, 2, 2]),
        mvit.MSBlockConfig(2, 32, 32, [3, 3, 3], [3, 3, 3], [1, 2, 2], [1, 1, 1]),
    ]
    return video.MViT((16, 16), args.frames, blocks, is_v2, not is_v2, is_v2, is_v2, num_classes=5)


model = {
    "r3d": lambda: video_resnet([resnet.Conv3DSimple] * 2, resnet.BasicStem),
    "mc3": lambda: video_resnet([resnet.Conv3DSimple, resnet.Conv3DNoTemporal], resnet.BasicStem),
    "r2plus1d": lambda: video_resnet([resnet.Conv2Plus1D] * 2, resnet.R2Plus1dStem),
    "s3d": s3d,
    "mvit_v1": lambda: small_mvit(False),
    "mvit_v2": lambda: small_mvit(True),
    "swin3d": lambda: video.SwinTransformer3d(
        [2, 2, 2], 24, [2, 1], [2, 4], [2, 4, 4], num_classes=5
    ),
    "raft": optical_flow.raft_small,
}[args.model]().to(device)
optimizer = torch.optim.AdamW(model.parameters(), 2e-4)

for _ in range(12):
    with torch.autocast(device, torch.bfloat16, enabled=args.bf16):
        if args.model == "raft":
            first, second = (torch.rand(2, 1, 3, 128, 128) * 2 - 1).to(device)
            flow = model(first, second, num_flow_updates=1)[-1]
            loss = (flow - torch.randn(1, 2, 128, 128).to(device)).abs().mean()
        else:
            clips, labels = (
                torch.randn(2, 3, args.frames, 16, 16).to(device),
                torch.randint(5, (2,)).to(device),
            )
            loss = nn.functional.cross_entropy(model(clips), labels)
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()
    print(f"loss {loss.item():.4f}")
