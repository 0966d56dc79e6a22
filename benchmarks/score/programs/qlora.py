"""Trains LoRA adapters on a tiny Mistral whose weights bitsandbytes has quantized."""

import argparse

import peft
import torch
from transformers import BitsAndBytesConfig, MistralConfig, MistralForCausalLM

parser = argparse.ArgumentParser()
parser.add_argument("kind", choices=["nf4", "fp4", "int8"])
parser.add_argument("--double", action="store_true")
parser.add_argument("--bf16", action="store_true")
args = parser.parse_args()
device = "cuda" if torch.cuda.is_available() else "cpu"
torch.manual_seed(0)

config = MistralConfig(
    vocab_size=64,
    hidden_size=64,
    intermediate_size=128,
    num_hidden_layers=1,
    num_attention_heads=4,
    num_key_value_heads=2,
)
MistralForCausalLM(config).save_pretrained("base")
if args.kind == "int8":
    quantization = BitsAndBytesConfig(load_in_8bit=True)
else:
    quantization = BitsAndBytesConfig(
        load_in_4bit=True,
        bnb_4bit_quant_type=args.kind,
        bnb_4bit_use_double_quant=args.double,
        bnb_4bit_compute_dtype=torch.bfloat16 if args.bf16 else torch.float32,
    )
model = MistralForCausalLM.from_pretrained(
    "base", quantization_config=quantization, device_map=device
)
model = peft.prepare_model_for_kbit_training(model, use_gradient_checkpointing=args.double)
adapters = peft.LoraConfig(
    r=4, lora_dropout=0.05, target_modules="all-linear", task_type="CAUSAL_LM"
)
model = peft.get_peft_model(model, adapters).train()
optimizer = torch.optim.AdamW([p for p in model.parameters() if p.requires_grad], 2e-4)

for _ in range(12):
    tokens = torch.randint(3, 64, (4, 12)).to(device)
    with torch.autocast(device, torch.bfloat16, enabled=args.bf16):
        loss = model(input_ids=tokens, labels=tokens).loss
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()
    print(f"loss {loss.item():.4f}")
