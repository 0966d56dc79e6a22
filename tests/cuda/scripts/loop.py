"""A plain loop with the habits of GPU users, one switch each. It takes a GPU if it finds one."""

import argparse

import torch
import torch.nn.functional as F
from torch import nn
from torch.nn.attention import SDPBackend, sdpa_kernel

parser = argparse.ArgumentParser()
add = parser.add_argument
add("model", choices=("transformer", "convolutions", "lstm"))
add("precision", choices=("float32", "default", "tf32", "bf16", "fp16"))
add("--optimizer", default="fused", choices=("fused", "foreach", "capturable", "fused-sgd"))
add("--compile", nargs="?", const="default", metavar="MODE")
add("--attention", choices=("FLASH_ATTENTION", "EFFICIENT_ATTENTION", "CUDNN_ATTENTION"))
add("--dropout", type=float, default=0.0)
add("--seed", type=int, default=0)
for switch in ("--sync-norm", "--graph", "--prefetch", "--scatter"):
    add(switch, action="store_true")
args = parser.parse_args()

device = "cuda" if torch.cuda.is_available() else "cpu"
if args.precision == "float32":
    torch.backends.cudnn.allow_tf32 = False
if args.precision == "tf32":
    torch.set_float32_matmul_precision("high")
short = {"bf16": torch.bfloat16, "fp16": torch.float16}.get(args.precision)
torch.manual_seed(args.seed)


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.second = nn.RMSNorm(128), nn.LayerNorm(128)
        self.qkv, self.out = nn.Linear(128, 384), nn.Linear(128, 128)
        self.mlp = nn.Sequential(
            nn.Linear(128, 256), nn.GELU(), nn.Dropout(args.dropout), nn.Linear(256, 128)
        )

    def forward(self, x):
        q, k, v = self.qkv(self.first(x)).unflatten(-1, (3, 2, 64)).permute(2, 0, 3, 1, 4)
        mixed = F.scaled_dot_product_attention(q, k, v, dropout_p=args.dropout, is_causal=True)
        x = x + self.out(mixed.transpose(1, 2).flatten(2))
        return x + self.mlp(self.second(x))


class Sequence(nn.Module):
    def __init__(self):
        super().__init__()
        self.embed, self.head = nn.Embedding(96, 128), nn.Linear(128, 96)
        if args.model == "lstm":
            self.body = nn.LSTM(128, 128, 2, batch_first=True, dropout=args.dropout)
        else:
            self.body = nn.Sequential(Block(), Block())

    def forward(self, tokens):
        x = self.embed(tokens)
        if args.scatter:  # several rows go to one place, and any of them may stay
            places = tokens.unsqueeze(-1).expand_as(x) % 48
            x = x + torch.zeros_like(x).scatter(1, places, x.detach())
        x = self.body(x)
        return self.head(x[0] if args.model == "lstm" else x).flatten(0, 1)


def convolutions():
    norm = nn.SyncBatchNorm if args.sync_norm else nn.BatchNorm2d
    return nn.Sequential(
        nn.Conv2d(3, 32, 3, padding=1), norm(32), nn.ReLU(), nn.MaxPool2d(2),
        nn.Conv2d(32, 64, 3, padding=1), norm(64), nn.ReLU(),
        nn.Conv2d(64, 64, 3, groups=64), nn.GroupNorm(8, 64), nn.SiLU(),
        nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Dropout(args.dropout), nn.Linear(64, 96),
    )  # fmt: skip


def batch():
    if args.model == "convolutions":
        pair = torch.randn(16, 3, 24, 24), torch.randint(96, (16,))
    else:
        tokens = torch.randint(96, (4, 49))
        pair = tokens[:, :-1].contiguous(), tokens[:, 1:].flatten()
    if not (args.prefetch and device == "cuda"):
        return [tensor.to(device) for tensor in pair]
    with torch.cuda.stream(side):
        moved = [tensor.pin_memory().to(device, non_blocking=True) for tensor in pair]
    torch.cuda.current_stream().wait_stream(side)
    for tensor in moved:
        tensor.record_stream(torch.cuda.current_stream())
    return moved


model = (convolutions() if args.model == "convolutions" else Sequence()).to(device)
if args.optimizer == "fused-sgd":
    optimizer = torch.optim.SGD(model.parameters(), 0.05, momentum=0.9, fused=True)
else:
    optimizer = torch.optim.AdamW(model.parameters(), 1e-3, **{args.optimizer: True})
forward = torch.compile(model, mode=args.compile) if args.compile else model
scaler = torch.amp.GradScaler(device, init_scale=1024, enabled=short is torch.float16)
side = torch.cuda.Stream() if device == "cuda" else None


def step(inputs, labels):
    with torch.autocast(device, short, enabled=bool(short)):
        loss = F.cross_entropy(forward(inputs), labels)
    scaler.scale(loss).backward()
    scaler.unscale_(optimizer)
    nn.utils.clip_grad_norm_(model.parameters(), 1)
    scaler.step(optimizer)
    scaler.update()
    return loss.detach()


def train():
    losses = []
    for _ in range(3 if args.graph else 14):
        optimizer.zero_grad()
        losses.append(step(*batch()).to("cpu", non_blocking=args.prefetch))
    return losses


def train_in_a_graph():
    """Warm up on a side stream, capture a whole step, and replay it."""
    side.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(side):
        losses = train()
    torch.cuda.current_stream().wait_stream(side)
    graph, fixed = torch.cuda.CUDAGraph(), batch()
    optimizer.zero_grad()
    with torch.cuda.graph(graph):
        loss = step(*fixed)
    for _ in range(11):
        for old, new in zip(fixed, batch(), strict=True):
            old.copy_(new)
        graph.replay()
        losses.append(loss.cpu())
    return losses


if args.attention:
    with sdpa_kernel(getattr(SDPBackend, args.attention)):
        losses = train()
else:
    losses = train_in_a_graph() if args.graph else train()
getattr(torch, device).synchronize()
print(f"loss {losses[0]:.4f}, then loss {losses[-1]:.4f}")
