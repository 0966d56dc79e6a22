"""Small programs with the habits of other fields. Each function gives a model and its loss."""

import argparse
import copy

import torch
from torch import nn
from torch.nn import functional
from torch.optim import swa_utils

parser = argparse.ArgumentParser()
parser.add_argument("habit")
parser.add_argument("--bf16", action="store_true")
args = parser.parse_args()
device = "cuda" if torch.cuda.is_available() else "cpu"
torch.manual_seed(0)


def rows(*shape):
    return torch.randn(shape).to(device)


def network(inputs, outputs, middle=None):
    return nn.Sequential(
        nn.Linear(inputs, 32), middle or nn.Identity(), nn.Tanh(), nn.Linear(32, outputs)
    ).to(device)


def classify(model, inputs):
    return functional.cross_entropy(model(inputs), torch.randint(4, (len(inputs),)).to(device))


def averaged():
    model = network(16, 4, nn.BatchNorm1d(32))
    average = swa_utils.AveragedModel(model, multi_avg_fn=swa_utils.get_ema_multi_avg_fn(0.99))

    def loss():
        average.update_parameters(model)
        inputs = rows(16, 16)
        with torch.no_grad():
            taught = average(inputs)
        return classify(model, inputs) + functional.mse_loss(
            model(inputs + 0.1 * rows(16, 16)), taught
        )

    return model, loss


def momentum_queue():
    model = network(16, 8, nn.BatchNorm1d(32))
    teacher, queue = copy.deepcopy(model).requires_grad_(False), functional.normalize(rows(32, 8))

    def loss():
        for old, new in zip(teacher.parameters(), model.parameters(), strict=True):
            old.data = 0.99 * old.data + 0.01 * new.data
        inputs = rows(8, 16)
        query, key = (
            functional.normalize(net(inputs + 0.1 * rows(8, 16))) for net in (model, teacher)
        )
        logits = torch.cat([(query * key).sum(1, keepdim=True), query @ queue.clone().T], 1)
        queue.copy_(torch.cat([key, queue[:-8]]))
        return -(logits / 0.07).log_softmax(1)[:, 0].mean()

    return model, loss


def pixels():
    model = nn.Sequential(
        nn.Conv2d(3, 8, 3), nn.BatchNorm2d(8), nn.ReLU(), nn.Flatten(), nn.Linear(288, 4)
    )
    return model, lambda: classify(model, torch.randint(256, (8, 3, 8, 8)).float().to(device))


def prices():
    model = nn.Sequential(nn.Linear(3, 32), nn.ReLU(), nn.Linear(32, 1))
    scale, middle = torch.tensor([[10, 500, 0.01], [1990, 2000, 0.05]]).to(device)

    def loss():
        houses = rows(32, 3) * scale + middle
        return functional.mse_loss(model(houses), 150 * houses[:, 1:2])

    return model, loss


def offset():
    model = nn.Sequential(nn.BatchNorm1d(16), network(16, 4, nn.LayerNorm(32)))
    return model, lambda: classify(model, 1013 + rows(32, 16))


def zero_head():
    model = network(16, 4)
    nn.init.zeros_(model[-1].weight)
    nn.init.zeros_(model[-1].bias)
    return model, lambda: classify(model, rows(16, 16))


def zero_gates():
    class Gated(nn.Module):
        def __init__(self):
            super().__init__()
            self.branch, self.gate = network(16, 16), nn.Parameter(torch.zeros(()))

        def forward(self, inputs):
            return inputs + self.gate * self.branch(inputs)

    model = nn.Sequential(Gated(), Gated(), nn.Linear(16, 4))
    return model, lambda: classify(model, rows(16, 16))


def zero_mean():
    norms = [nn.BatchNorm1d(16) for _ in range(3)]
    model = nn.Sequential(
        norms[0],
        nn.Linear(16, 16, bias=False),
        norms[1],
        nn.Linear(16, 16),
        norms[2],
        nn.Linear(16, 4),
    )
    return model, lambda: classify(model, rows(16, 16))


def physics():
    model = network(1, 1)

    def loss():
        x = rows(32, 1).requires_grad_()
        (slope,) = torch.autograd.grad((height := model(x)).sum(), x, create_graph=True)
        (bend,) = torch.autograd.grad(slope.sum(), x, create_graph=True)
        return (bend + height).square().mean() + (model(x.new_zeros(1, 1)) - 1).square().mean()

    return model, loss


def meta_learning():
    model = network(1, 1)

    def loss():
        x, phase, weights = rows(2, 8, 1), rows(1), dict(model.named_parameters())
        inner = functional.mse_loss(model(x[0]), (x[0] + phase).sin())
        slopes = torch.autograd.grad(inner, list(weights.values()), create_graph=True)
        adapted = {
            name: w - 0.01 * slope for (name, w), slope in zip(weights.items(), slopes, strict=True)
        }
        return functional.mse_loss(
            torch.func.functional_call(model, adapted, x[1]), (x[1] + phase).sin()
        )

    return model, loss


def perturbed():
    model = network(16, 4)

    def loss():
        inputs, labels = rows(16, 16).requires_grad_(), torch.randint(4, (16,)).to(device)
        (slope,) = torch.autograd.grad(functional.cross_entropy(model(inputs), labels), inputs)
        return functional.cross_entropy(model(inputs.detach() + 0.1 * slope.sign()), labels)

    return model, loss


def forecast():
    class Patches(nn.Module):
        def __init__(self):
            super().__init__()
            self.embed, self.head = nn.Linear(8, 8), nn.Linear(56, 4)

        def forward(self, series):
            mean, spread = series.mean(1, keepdim=True), series.std(1, keepdim=True)
            patches = ((series - mean) / spread).unfold(1, 8, 4)
            return self.head(self.embed(patches).relu().flatten(1)) * spread + mean

    model = Patches()

    def loss():
        series = 100 + rows(8, 36).cumsum(1)
        return functional.l1_loss(model(series[:, :32]), series[:, 32:])

    return model, loss


def fourier():
    class Spectral(nn.Module):
        def __init__(self):
            super().__init__()
            self.lift, self.drop = nn.Linear(1, 8), nn.Linear(8, 1)
            self.modes = nn.Parameter(torch.randn(4, 8, 8, dtype=torch.cfloat) / 8)

        def forward(self, field):
            waves = torch.fft.rfft(self.lift(field).float(), dim=1)[:, :4]
            return self.drop(
                torch.fft.irfft(torch.einsum("bmi,mio->bmo", waves, self.modes), 16, 1).tanh()
            )

    model = Spectral()
    return model, lambda: functional.mse_loss(model(field := rows(8, 16, 1)), field.cumsum(1))


def gaussian_process():
    model = nn.ModuleDict(
        {"features": network(2, 2), "noise": nn.ParameterList([torch.tensor(-1.0)])}
    )
    points = rows(24, 2)

    def loss():
        features = model["features"](points).float()
        kernel = (-(features[:, None] - features).square().sum(2)).exp()
        kernel = kernel + model["noise"][0].exp() * torch.eye(24, device=device)
        with torch.autocast(device, enabled=False):
            prior = torch.distributions.MultivariateNormal(kernel.new_zeros(24), kernel)
            return -prior.log_prob(points[:, 0].sin()) / 24

    return model, loss


def recommender():
    model = nn.ModuleList([nn.Embedding(50, 8, sparse=True), nn.EmbeddingBag(50, 8, sparse=True)])

    def loss():
        users, baskets = (
            torch.randint(50, (16,)).to(device),
            torch.randint(50, (2, 16, 3)).to(device),
        )
        gap = (model[0](users) * (model[1](baskets[0]) - model[1](baskets[1]))).sum(1)
        return -functional.logsigmoid(gap).mean()

    return model, loss


def carried_state():
    model = nn.ModuleList([nn.Embedding(20, 16), nn.LSTM(16, 16), nn.Linear(16, 20)])
    model[2].weight, state = model[0].weight, [None]

    def loss():
        tokens = torch.randint(20, (9, 4)).to(device)
        hidden, last = model[1](model[0](tokens[:-1]), state[0])
        state[0] = tuple(part.detach() for part in last)
        return functional.cross_entropy(model[2](hidden).flatten(0, 1), tokens[1:].flatten())

    return model, loss


def pruned():
    from torch.nn.utils import prune

    model = network(16, 4)
    prune.l1_unstructured(model[0], "weight", 0.5)
    return model, lambda: classify(model, rows(16, 16)) + 1e-3 * model[-1].weight.abs().sum()


def experts():
    class Mixture(nn.Module):
        def __init__(self):
            super().__init__()
            self.router, self.experts = (
                nn.Linear(16, 4),
                nn.ModuleList(network(16, 4) for _ in range(4)),
            )

        def forward(self, inputs):
            shares, chosen = self.router(inputs).float().softmax(1).topk(2)
            total = inputs.new_zeros(len(inputs), 4)
            for number, expert in enumerate(self.experts):
                row, place = torch.where(chosen == number)
                total.index_add_(0, row, expert(inputs[row]) * shares[row, place, None])
            return total

    model = Mixture()
    return model, lambda: classify(model, rows(16, 16))


model, loss_of_a_batch = globals()[args.habit]()
model.to(device)
optimizer = (torch.optim.SparseAdam if args.habit == "recommender" else torch.optim.Adam)(
    list(model.parameters()), 1e-3
)

for _ in range(12):
    with torch.autocast(device, torch.bfloat16, enabled=args.bf16):
        loss = loss_of_a_batch()
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()
    print(f"loss {loss.item():.4f}")
