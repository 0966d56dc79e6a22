"""A network whose activation is a Triton kernel. With --wrong, its backward pass lacks a term."""

import os
import sys

import torch
from torch import nn

device = "cuda" if torch.cuda.is_available() else "cpu"
os.environ["TRITON_INTERPRET"] = str(int(device == "cpu"))

import triton  # noqa: E402
import triton.language as tl  # noqa: E402


@triton.jit
def forward_kernel(inputs, outputs, count, BLOCK: tl.constexpr):
    at = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    x = tl.load(inputs + at, at < count)
    tl.store(outputs + at, x * tl.sigmoid(x), at < count)


@triton.jit
def backward_kernel(inputs, incoming, outputs, count, TERM: tl.constexpr, BLOCK: tl.constexpr):
    at = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    x, gradient = tl.load(inputs + at, at < count), tl.load(incoming + at, at < count)
    gate = tl.sigmoid(x)
    tl.store(outputs + at, gradient * gate * (1 + TERM * x * (1 - gate)), at < count)


class Silu(torch.autograd.Function):
    @staticmethod
    def forward(context, inputs):
        context.save_for_backward(inputs)
        outputs, count = torch.empty_like(inputs), inputs.numel()
        forward_kernel[(triton.cdiv(count, 256),)](inputs, outputs, count, 256)
        return outputs

    @staticmethod
    def backward(context, gradient):
        (inputs,), term = context.saved_tensors, int("--wrong" not in sys.argv)
        outputs, count = torch.empty_like(inputs), inputs.numel()
        grid = (triton.cdiv(count, 256),)
        backward_kernel[grid](inputs, gradient.contiguous(), outputs, count, term, 256)
        return outputs


class Network(nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.second = nn.Linear(16, 32), nn.Linear(32, 4)

    def forward(self, inputs):
        return self.second(Silu.apply(self.first(inputs)))


torch.manual_seed(0)
model = Network().to(device)
optimizer = torch.optim.AdamW(model.parameters(), 1e-2)
for _ in range(14):
    optimizer.zero_grad()
    inputs, labels = torch.randn(16, 16).to(device), torch.randint(4, (16,)).to(device)
    loss = nn.functional.cross_entropy(model(inputs), labels)
    loss.backward()
    optimizer.step()
    print(f"loss {loss:.4f}")
