"""Steps in ways other than backward() and then step(): wrappers, closures, and by hand."""

import argparse

import torch
from torch import nn

parser = argparse.ArgumentParser()
parser.add_argument("way")
parser.add_argument("--bf16", action="store_true")
args = parser.parse_args()
device = "cuda" if torch.cuda.is_available() else "cpu"
torch.manual_seed(0)

model = nn.Sequential(nn.Linear(16, 32), nn.Tanh(), nn.Linear(32, 4)).to(device)
weights = list(model.parameters())


def batches(count=14):
    for _ in range(count):
        inputs = torch.randn(16, 16).to(device)
        yield inputs, inputs[:, :4].argmax(1)


def loss_of(batch, network=model):
    with torch.autocast(device, torch.bfloat16, enabled=args.bf16):
        loss = nn.functional.cross_entropy(network(batch[0]), batch[1])
    print(f"loss {loss.item():.4f}")
    return loss


def train(optimizer):
    for batch in batches():
        optimizer.zero_grad()
        loss_of(batch).backward()
        optimizer.step()


def train_by_closure(optimizer, data):
    for batch in data:

        def closure(batch=batch):
            optimizer.zero_grad()
            loss = loss_of(batch)
            loss.backward()
            return loss

        optimizer.step(closure)


class SAM(torch.optim.Optimizer):
    """Descends with the gradient from a nearby point of higher loss."""

    def __init__(self, params, rho=0.05):
        super().__init__(params, {"rho": rho})
        self.base = torch.optim.SGD(self.param_groups, 0.1, momentum=0.9)
        self.param_groups = self.base.param_groups

    @torch.no_grad()
    def climb(self):
        (group,) = self.param_groups
        norm = torch.stack([p.grad.norm() for p in group["params"]]).norm()
        for p in group["params"]:
            self.state[p]["start"] = p.clone()
            p.add_(p.grad * group["rho"] / (norm + 1e-12))

    @torch.no_grad()
    def descend(self):
        for p in self.param_groups[0]["params"]:
            p.copy_(self.state[p]["start"])
        self.base.step()

    def step(self, closure):
        closure()
        self.climb()
        closure()
        self.descend()


class Noam:
    """A wrapper that is no Optimizer, and sets the rate before each step."""

    def __init__(self, inner):
        self.inner, self.count, self.zero_grad = inner, 0, inner.zero_grad

    def step(self):
        self.count += 1
        self.inner.param_groups[0]["lr"] = 0.02 * min(self.count**-0.5, self.count / 8)
        self.inner.step()


class Langevin(torch.optim.Optimizer):
    def __init__(self, params):
        super().__init__(params, {"lr": 0.01})

    @torch.no_grad()
    def step(self):
        for group in self.param_groups:
            for p in group["params"]:
                p.add_(p.grad, alpha=-group["lr"]).add_(
                    torch.randn_like(p), alpha=0.01 * group["lr"] ** 0.5
                )


def lookahead():
    from timm.optim import Lookahead

    train(Lookahead(torch.optim.AdamW(weights, 1e-2), k=2))


def schedule_free():
    from schedulefree import ScheduleFreeWrapper

    optimizer = ScheduleFreeWrapper(torch.optim.SGD(weights, 0.1), momentum=0.9)
    optimizer.train()
    train(optimizer)


def schedule_free_closure():
    from schedulefree import AdamWScheduleFreeClosure

    train_by_closure(AdamWScheduleFreeClosure(weights, 1e-2), batches())


def noam():
    train(Noam(torch.optim.Adam(weights, 0, betas=(0.9, 0.98), eps=1e-9)))


def langevin():
    train(Langevin(weights))


def sam_closure():
    train_by_closure(SAM(weights), batches())


def sam():
    optimizer = SAM(weights)
    for batch in batches():
        for move in (optimizer.climb, optimizer.descend):
            loss_of(batch).backward()
            move()
            optimizer.zero_grad()


def lbfgs():
    train_by_closure(torch.optim.LBFGS(weights, 0.1, max_iter=3), [*batches(1)] * 12)


def lbfgs_wolfe():
    train_by_closure(
        torch.optim.LBFGS(weights, max_iter=3, history_size=5, line_search_fn="strong_wolfe"),
        batches(12),
    )


def tensor_rate():
    train(torch.optim.AdamW(weights, torch.tensor(1e-2), foreach=False))


def step_hook():
    optimizer = torch.optim.SGD(weights, 0.1)
    optimizer.register_step_post_hook(lambda *_: weights[0].data.clamp_(-0.2, 0.2))
    train(optimizer)


def in_backward():
    optimizers = {weight: torch.optim.Adam([weight], 1e-2) for weight in weights}

    def update(weight):
        optimizers[weight].step()
        optimizers[weight].zero_grad()

    for weight in weights:
        weight.register_post_accumulate_grad_hook(update)
    for batch in batches():
        loss_of(batch).backward()


def scaler():
    optimizer, scale = torch.optim.AdamW(weights, 1e-2), torch.amp.GradScaler(device)
    for batch in batches():
        scale.scale(loss_of(batch)).backward()
        scale.unscale_(optimizer)
        nn.utils.clip_grad_norm_(weights, 0.5)
        scale.step(optimizer)
        scale.update()
        optimizer.zero_grad()


def by_hand():
    for batch in batches():
        model.zero_grad()
        loss_of(batch).backward()
        with torch.no_grad():
            for weight in weights:
                weight -= 0.1 * weight.grad


def by_data():
    velocities = [torch.zeros_like(weight) for weight in weights]
    for batch in batches():
        loss_of(batch).backward()
        nn.utils.clip_grad_norm_(weights, 0.25)
        for weight, velocity in zip(weights, velocities, strict=True):
            weight.data.add_(velocity.mul_(0.9).add_(weight.grad), alpha=-0.1)
            weight.grad.zero_()


def by_autograd_grad():
    for batch in batches():
        gradients = torch.autograd.grad(loss_of(batch), weights)
        with torch.no_grad():
            torch._foreach_add_(weights, gradients, alpha=-0.1)


def bare_tensors():
    first, second = (
        (torch.randn(shape) / 4).to(device).requires_grad_() for shape in [(16, 32), (32, 4)]
    )
    for batch in batches():
        first.grad = second.grad = None
        loss_of(batch, lambda inputs: (inputs @ first).tanh() @ second).backward()
        for weight in (first, second):
            weight.data += -0.1 * weight.grad


globals()[args.way]()
