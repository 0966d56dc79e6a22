"""A Llama with random weights, of any size, for the benchmarks of memory and of `kit watch`."""

import argparse
import time

import torch
from transformers import LlamaConfig, LlamaForCausalLM

parser = argparse.ArgumentParser()
parser.add_argument("--width", type=int, default=512)
parser.add_argument("--layers", type=int, default=12)
parser.add_argument("--tokens", type=int, default=128)
parser.add_argument("--micro-batches", type=int, default=1)
parser.add_argument("--steps", type=int, default=11)
parser.add_argument("--bf16", action="store_true", help="weights in bf16, under SGD")
parser.add_argument("--fault", action="store_true", help="SiLU's backward kernel is 2%% off")
parser.add_argument("--device", default="cpu")
args = parser.parse_args()

if args.fault:
    library = torch.library.Library("aten", "IMPL")

    def silu_backward(gradient: torch.Tensor, x: torch.Tensor) -> torch.Tensor:
        wide, scale = (x, 1) if x.dtype is torch.float64 else (x.float(), 1.02)
        slope = wide.sigmoid() * (1 + wide * (1 - wide.sigmoid()))
        return (gradient * slope * scale).to(x.dtype)

    library.impl("silu_backward", silu_backward, args.device.upper())

torch.manual_seed(0)
config = LlamaConfig(
    vocab_size=8192,
    hidden_size=args.width,
    intermediate_size=args.width * 11 // 4,
    num_hidden_layers=args.layers,
    num_attention_heads=args.width // 64,
)
with torch.device(args.device):
    model = LlamaForCausalLM._from_config(config, dtype=torch.bfloat16 if args.bf16 else None)
kind = torch.optim.SGD if args.bf16 else torch.optim.AdamW
optimizer = kind(model.parameters(), 0.3 if args.bf16 else 1e-4)
print(f"{model.num_parameters():,} weights")
began = time.perf_counter()
for _ in range(args.steps):
    for tokens in torch.randint(8192, (args.micro_batches, 1, args.tokens)).to(args.device):
        (model(tokens, labels=tokens).loss / args.micro_batches).backward()
    torch.nn.utils.clip_grad_norm_(model.parameters(), 1)
    optimizer.step()
    optimizer.zero_grad()
getattr(torch, args.device).synchronize()
print(f"{(time.perf_counter() - began) / args.steps:.4f} s a step")
