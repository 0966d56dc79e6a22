"""Tunes a tiny Llama with one of PEFT's methods. Words such as r=4 go to its configuration."""

import argparse
import ast

import peft
import torch
from transformers import LlamaConfig, LlamaForCausalLM

parser = argparse.ArgumentParser()
parser.add_argument("method")
parser.add_argument("options", nargs="*")
parser.add_argument("--checkpointing", action="store_true")
parser.add_argument("--bf16", action="store_true")
args = parser.parse_args()
device = "cuda" if torch.cuda.is_available() else "cpu"
torch.manual_seed(0)

options = {name: ast.literal_eval(value) for name, value in (o.split("=") for o in args.options)}
model = LlamaForCausalLM(
    LlamaConfig(
        vocab_size=64,
        hidden_size=32,
        intermediate_size=64,
        num_hidden_layers=2,
        num_attention_heads=4,
    )
)
if args.checkpointing:
    model.gradient_checkpointing_enable()
config = getattr(peft, f"{args.method}Config")(task_type="CAUSAL_LM", **options)
model = peft.get_peft_model(model, config).to(device).train()
optimizer = torch.optim.AdamW([p for p in model.parameters() if p.requires_grad], 1e-3)

for step in range(12):
    tokens = torch.randint(3, 64, (4, 12)).to(device)
    with torch.autocast(device, torch.bfloat16, enabled=args.bf16):
        loss = model(input_ids=tokens, attention_mask=torch.ones_like(tokens), labels=tokens).loss
    loss.backward()
    optimizer.step()
    if args.method == "AdaLora":
        model.base_model.update_and_allocate(step)
    optimizer.zero_grad()
    print(f"loss {loss.item():.4f}")
