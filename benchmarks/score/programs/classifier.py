"""Trains one of torchvision's classifiers, with fewer layers where its class allows that."""

import argparse

import torch
from torch import nn
from torchvision import models
from torchvision.models import convnext, efficientnet, regnet, resnet, swin_transformer, vgg

parser = argparse.ArgumentParser()
parser.add_argument("model")
parser.add_argument("--size", type=int, default=32)
parser.add_argument("--batch", type=int, default=4)
parser.add_argument("--adamw", action="store_true")
parser.add_argument("--bf16", action="store_true")
args = parser.parse_args()
device = "cuda" if torch.cuda.is_available() else "cpu"
torch.manual_seed(0)


def with_small_head(model, features):
    model.avgpool = nn.AdaptiveAvgPool2d(1)
    model.classifier = nn.Sequential(
        nn.Dropout(), nn.Linear(features, 64), nn.ReLU(True), nn.Linear(64, 10)
    )
    return model


def swin(**options):
    return models.SwinTransformer([4, 4], 24, [2, 2], [2, 4], [4, 4], num_classes=10, **options)


def small_efficientnet(first):
    blocks = [
        first(1, 3, 1, 16, 16, 1),
        first(4, 3, 2, 16, 24, 2),
        efficientnet.MBConvConfig(6, 5, 2, 24, 40, 2),
    ]
    return models.EfficientNet(blocks, 0.2, num_classes=10)


def small_regnet(**options):
    return models.RegNet(regnet.BlockParams.from_init_params(5, 24, 24.5, 2.5, 8, **options), 10)


def narrow_resnet(**options):
    model = models.ResNet(resnet.Bottleneck, [1, 1, 1, 1], **options)
    model.layer3, model.layer4, model.fc = nn.Identity(), nn.Identity(), nn.Linear(512, 10)
    return model


SMALL = {
    "alexnet": lambda: with_small_head(models.AlexNet(), 256),
    "vgg": lambda: with_small_head(
        models.VGG(vgg.make_layers([16, "M", 32, "M", 64, 64, "M"]), init_weights=False), 64
    ),
    "vgg_bn": lambda: with_small_head(
        models.VGG(vgg.make_layers([16, "M", 32, "M", 64, 64], True), init_weights=False), 64
    ),
    "resnet": narrow_resnet,
    "resnet_zero": lambda: narrow_resnet(zero_init_residual=True),
    "resnext": lambda: narrow_resnet(groups=8, width_per_group=4),
    "wide_resnet": lambda: narrow_resnet(width_per_group=128),
    "densenet": lambda: models.DenseNet(12, (3, 4, 4), 24, num_classes=10),
    "convnext": lambda: models.ConvNeXt(
        [convnext.CNBlockConfig(24, 48, 2), convnext.CNBlockConfig(48, None, 2)],
        0.1,
        num_classes=10,
    ),
    "efficientnet": lambda: small_efficientnet(efficientnet.MBConvConfig),
    "efficientnet_v2": lambda: small_efficientnet(efficientnet.FusedMBConvConfig),
    "mobilenet_v2": lambda: models.MobileNetV2(
        10, 0.5, [[1, 16, 1, 1], [6, 24, 2, 2], [6, 32, 2, 2]]
    ),
    "regnet_x": small_regnet,
    "regnet_y": lambda: small_regnet(se_ratio=0.25),
    "shufflenet": lambda: models.ShuffleNetV2([2, 3, 2], [24, 48, 96, 192, 256], 10),
    "vit": lambda: models.VisionTransformer(args.size, 8, 2, 4, 64, 128, num_classes=10),
    "swin": swin,
    "swin_v2": lambda: swin(
        block=swin_transformer.SwinTransformerBlockV2,
        downsample_layer=swin_transformer.PatchMergingV2,
    ),
    "maxvit": lambda: models.MaxVit(
        (args.size,) * 2, 16, 4, [16, 32], [1, 1], 8, 0.1, num_classes=10
    ),
    "googlenet": lambda: models.GoogLeNet(10, aux_logits=False, init_weights=True),
    "inception": lambda: models.Inception3(10, aux_logits=False, init_weights=True),
}
model = SMALL[args.model]() if args.model in SMALL else models.get_model(args.model, num_classes=10)
if args.model == "inception":  # its first stages only
    for name, _ in list(model.named_children()):
        if name.startswith(("Mixed_5d", "Mixed_6c", "Mixed_6d", "Mixed_6e", "Mixed_7")):
            setattr(model, name, nn.Identity())
    model.Mixed_6a, model.Mixed_6b, model.fc = nn.Identity(), nn.Identity(), nn.Linear(288, 10)
if args.model == "googlenet":
    for name in ("4a", "4b", "4c", "4d", "4e", "5a", "5b"):
        setattr(model, f"inception{name}", nn.Identity())
    model.fc = nn.Linear(480, 10)
model.to(device)
if args.adamw:
    optimizer = torch.optim.AdamW(model.parameters(), 1e-3, weight_decay=0.05)
else:
    optimizer = torch.optim.SGD(model.parameters(), 0.01, momentum=0.9, weight_decay=1e-4)

for _ in range(12):
    images = torch.randn(args.batch, 3, args.size, args.size).to(device)
    labels = torch.randint(10, (args.batch,)).to(device)
    with torch.autocast(device, torch.bfloat16, enabled=args.bf16):
        loss = nn.functional.cross_entropy(model(images), labels, label_smoothing=0.1)
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()
    print(f"loss {loss.item():.4f}")
