"""Trains an autoencoder whose code is drawn at random."""

import argparse

import torch
from torch import distributions, nn
from torch.nn import functional

parser = argparse.ArgumentParser()
parser.add_argument("draw")
parser.add_argument("--bf16", action="store_true")
args = parser.parse_args()
device = "cuda" if torch.cuda.is_available() else "cpu"
torch.manual_seed(0)


def straight_through(chances):
    return chances + (torch.bernoulli(chances) - chances).detach()


def masked(code):
    order = torch.rand(code.shape, device=device).argsort(1)
    return code.scatter(1, order[:, :4], 0.0)


DRAWS = {
    "normal": lambda code: code + torch.randn_like(code) * (0.5 * code.flip(1)).exp(),
    "gumbel": lambda code: functional.gumbel_softmax(code, 0.7),
    "gumbel_hard": lambda code: functional.gumbel_softmax(code, hard=True),
    "bernoulli": lambda code: straight_through(code.sigmoid()),
    "multinomial": lambda code: (
        code * functional.one_hot(torch.multinomial(code.softmax(1), 3), 8).sum(1)
    ),
    "gamma": lambda code: distributions.Gamma(functional.softplus(code) + 0.5, 1.0).rsample(),
    "dirichlet": lambda code: distributions.Dirichlet(functional.softplus(code) + 0.5).rsample(),
    "uniform": lambda code: code + torch.empty_like(code).uniform_(-0.5, 0.5),
    "masked": masked,
    "rrelu": lambda code: functional.rrelu(code, training=True),
    "alpha_dropout": lambda code: functional.alpha_dropout(functional.selu(code), 0.2, True),
}


class Autoencoder(nn.Module):
    def __init__(self):
        super().__init__()
        self.encode = nn.Sequential(nn.Linear(16, 32), nn.ELU(), nn.Linear(32, 8))
        self.decode = nn.Linear(8, 16)

    def forward(self, inputs):
        code = self.encode(inputs).float()
        return self.decode(DRAWS[args.draw](code)), code


model = Autoencoder().to(device)
optimizer = torch.optim.Adam(model.parameters(), 1e-3)

for _ in range(12):
    inputs = torch.rand(16, 16).to(device)
    with torch.autocast(device, torch.bfloat16, enabled=args.bf16):
        logits, code = model(inputs)
        loss = (
            functional.binary_cross_entropy_with_logits(logits, inputs)
            + 0.01 * code.square().mean()
        )
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()
    print(f"loss {loss.item():.4f}")
