"""Trains a small GAN, with one of the usual ways to keep its critic smooth."""

import argparse

import torch
from torch import nn
from torch.nn.functional import softplus

parser = argparse.ArgumentParser()
parser.add_argument("kind", choices=["dcgan", "wgan_gp", "r1", "spectral"])
parser.add_argument("--bf16", action="store_true")
args = parser.parse_args()
device = "cuda" if torch.cuda.is_available() else "cpu"
torch.manual_seed(0)

wrap = nn.utils.spectral_norm if args.kind == "spectral" else lambda layer: layer
norm = {"dcgan": nn.BatchNorm2d(16), "wgan_gp": nn.InstanceNorm2d(16, affine=True)}.get(
    args.kind, nn.Identity()
)
maker = nn.Sequential(
    nn.ConvTranspose2d(8, 16, 4),
    nn.BatchNorm2d(16),
    nn.ReLU(True),
    nn.ConvTranspose2d(16, 1, 4, 2, 1),
    nn.Tanh(),
).to(device)
critic = nn.Sequential(
    wrap(nn.Conv2d(1, 16, 4, 2, 1)),
    norm,
    nn.LeakyReLU(0.2, True),
    wrap(nn.Conv2d(16, 1, 4)),
    nn.Flatten(0),
).to(device)
optimizers = [
    torch.optim.Adam(net.parameters(), 2e-4, betas=(0.5, 0.999)) for net in (critic, maker)
]


def slopes(images):
    images = images.detach().requires_grad_()
    (gradient,) = torch.autograd.grad(critic(images).sum(), images, create_graph=True)
    return gradient.flatten(1).norm(dim=1)


for _ in range(14):
    real = torch.randn(8, 1, 8, 8).tanh().to(device)
    with torch.autocast(device, torch.bfloat16, enabled=args.bf16):
        fake = maker(torch.randn(8, 8, 1, 1, device=device))
        if args.kind == "wgan_gp":
            between = real.lerp(fake.float(), torch.rand(8, 1, 1, 1, device=device))
            loss = (critic(fake.detach()) - critic(real) + 10 * (slopes(between) - 1) ** 2).mean()
        else:
            loss = (softplus(critic(fake.detach())) + softplus(-critic(real))).mean()
        if args.kind == "r1":
            loss = loss + 5 * slopes(real).square().mean()
    optimizers[0].zero_grad()
    loss.backward()
    optimizers[0].step()
    with torch.autocast(device, torch.bfloat16, enabled=args.bf16):
        loss = (-critic(fake) if args.kind == "wgan_gp" else softplus(-critic(fake))).mean()
    optimizers[1].zero_grad()
    loss.backward()
    optimizers[1].step()
    print(f"loss {loss.item():.4f}")
