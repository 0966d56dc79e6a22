"""Splits a small model's layers over the ranks that torchrun starts."""

import argparse
import os

import torch
from torch import distributed, nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import Replicate, Shard, parallel

parser = argparse.ArgumentParser()
parser.add_argument("plan", choices=["dtensor", "sequence", "fsdp", "tp_plan"])
parser.add_argument("--bf16", action="store_true")
args = parser.parse_args()
device = "cuda" if torch.cuda.is_available() else "cpu"
torch.manual_seed(0)

if device == "cuda":
    torch.cuda.set_device(int(os.environ["LOCAL_RANK"]))
distributed.init_process_group("nccl" if device == "cuda" else "gloo")
mesh = init_device_mesh(device, (distributed.get_world_size() // 2, 2), mesh_dim_names=("dp", "tp"))


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.embed, self.norm, self.head = nn.Embedding(32, 16), nn.LayerNorm(16), nn.Linear(16, 32)
        self.gate, self.up, self.down = nn.Linear(16, 32), nn.Linear(16, 32), nn.Linear(32, 16)

    def forward(self, tokens):
        normed = self.norm(hidden := self.embed(tokens))
        return self.head(
            hidden + self.down(nn.functional.silu(self.gate(normed)) * self.up(normed))
        )


if args.plan == "tp_plan":
    from transformers import LlamaConfig, LlamaForCausalLM

    config = LlamaConfig(
        vocab_size=32,
        hidden_size=32,
        intermediate_size=64,
        num_hidden_layers=1,
        num_attention_heads=4,
    )
    weights = LlamaForCausalLM(config)
    weights.save_pretrained("base")
    distributed.barrier()
    model = LlamaForCausalLM.from_pretrained("base", tp_plan="auto").train()
else:
    model = Block().to(device)
    layout = Shard(1) if args.plan == "sequence" else Replicate()
    plan = {
        "embed": parallel.RowwiseParallel(input_layouts=Replicate(), output_layouts=layout),
        "gate": parallel.ColwiseParallel(input_layouts=layout),
        "up": parallel.ColwiseParallel(input_layouts=layout),
        "down": parallel.RowwiseParallel(output_layouts=layout),
        "head": parallel.ColwiseParallel(input_layouts=layout, output_layouts=Replicate()),
    }
    if args.plan == "sequence":
        plan["norm"] = parallel.SequenceParallel(use_local_output=True)
    parallel.parallelize_module(model, mesh["tp"], plan)
    if args.plan == "fsdp":
        fully_shard(model, mesh=mesh["dp"])
optimizer = torch.optim.AdamW(model.parameters(), 1e-3, foreach=False)
# The ranks that share a model's layers take the same rows.
rows = torch.Generator().manual_seed(mesh["dp"].get_local_rank())

for _ in range(12):
    tokens = torch.randint(32, (4, 8), generator=rows).to(device)
    with torch.autocast(device, torch.bfloat16, enabled=args.bf16):
        if args.plan == "tp_plan":
            loss = model(input_ids=tokens, labels=tokens).loss
        else:
            loss = nn.functional.cross_entropy(
                model(tokens).flatten(0, 1), tokens.roll(-1, 1).flatten()
            )
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()
    print(f"loss {loss.item():.4f}")
distributed.barrier()  # or gloo may abort at the exit
distributed.destroy_process_group()
