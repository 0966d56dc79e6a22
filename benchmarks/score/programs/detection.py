"""Trains one of torchvision's detectors on a small backbone of our own."""

import argparse

import torch
from torch import nn
from torchvision.models import detection
from torchvision.models.detection import (
    anchor_utils,
    backbone_utils,
    faster_rcnn,
    keypoint_rcnn,
    mask_rcnn,
    ssd,
    ssdlite,
)
from torchvision.ops import Conv2dNormActivation, MultiScaleRoIAlign

parser = argparse.ArgumentParser()
parser.add_argument("model")
parser.add_argument("--bf16", action="store_true")
args = parser.parse_args()
device = "cuda" if torch.cuda.is_available() else "cpu"
torch.manual_seed(0)

stages = nn.Sequential(
    *(Conv2dNormActivation(a, b, stride=2) for a, b in [(3, 8), (8, 16), (16, 32), (32, 32)])
)
stages.out_channels = 32
sizes = {"min_size": 64, "max_size": 64}


def pyramid():
    return backbone_utils.BackboneWithFPN(stages, {"2": "0", "3": "1"}, [32, 32], 32)


def anchors(ratios=(0.5, 1.0, 2.0)):
    return anchor_utils.AnchorGenerator(((16,), (32,), (64,)), (ratios,) * 3)


def pool(size):
    return MultiScaleRoIAlign(["0", "1"], size, 2)


def rcnn(kind, **heads):
    return kind(
        pyramid(),
        rpn_anchor_generator=anchors(),
        rpn_post_nms_top_n_train=16,
        box_roi_pool=pool(3),
        box_head=faster_rcnn.TwoMLPHead(32 * 9, 32),
        box_predictor=faster_rcnn.FastRCNNPredictor(32, 3),
        box_batch_size_per_image=16,
        **sizes,
        **heads,
    )


if args.model == "faster_rcnn":
    model = rcnn(detection.FasterRCNN)
elif args.model == "mask_rcnn":
    model = rcnn(
        detection.MaskRCNN,
        mask_roi_pool=pool(4),
        mask_head=mask_rcnn.MaskRCNNHeads(32, [16], 1),
        mask_predictor=mask_rcnn.MaskRCNNPredictor(16, 16, 3),
    )
elif args.model == "keypoint_rcnn":
    model = rcnn(
        detection.KeypointRCNN,
        keypoint_roi_pool=pool(4),
        keypoint_head=keypoint_rcnn.KeypointRCNNHeads(32, [16]),
        keypoint_predictor=keypoint_rcnn.KeypointRCNNPredictor(16, 2),
    )
elif args.model == "retinanet":
    model = detection.RetinaNet(pyramid(), 3, anchor_generator=anchors(), **sizes)
elif args.model == "fcos":
    model = detection.FCOS(pyramid(), 3, anchor_generator=anchors((1.0,)), **sizes)
else:
    stages.out_channels = [32]
    head = ssdlite.SSDLiteHead([32], [4], 3, nn.BatchNorm2d) if args.model == "ssdlite" else None
    model = ssd.SSD(stages, anchor_utils.DefaultBoxGenerator([[2]]), (64, 64), 3, head=head)
model.to(device)
optimizer = torch.optim.SGD(model.parameters(), 0.002, momentum=0.9, weight_decay=1e-4)


def target():
    corners = torch.rand(2, 2) * 24
    boxes = torch.cat([corners, corners + 16 + torch.rand(2, 2) * 20], 1)
    found = {"boxes": boxes, "labels": torch.randint(1, 3, (2,))}
    if args.model == "mask_rcnn":
        found["masks"] = (torch.rand(2, 64, 64) > 0.5).to(torch.uint8)
    if args.model == "keypoint_rcnn":
        found["keypoints"] = torch.cat(
            [corners[:, None] + 16 * torch.rand(2, 2, 2), torch.ones(2, 2, 1)], 2
        )
    return {name: value.to(device) for name, value in found.items()}


for _ in range(12):
    images = [torch.rand(3, 64, 64).to(device) for _ in range(2)]
    with torch.autocast(device, torch.bfloat16, enabled=args.bf16):
        loss = sum(model(images, [target(), target()]).values())
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()
    print(f"loss {loss.item():.4f}")
