"""Train LoRA adapters on a small Llama with the Trainer."""

import argparse

import torch
from peft import LoraConfig, get_peft_model
from transformers import LlamaConfig, LlamaForCausalLM, Trainer, TrainingArguments, set_seed

parser = argparse.ArgumentParser()
parser.add_argument("--optim", default="adamw_torch_fused")
parser.add_argument("--no-checkpointing", action="store_true", help="which torch_xla lacks")
parser.add_argument("--set", nargs=2, action="append", default=[], metavar=("NAME", "TEXT"))
args = parser.parse_args()

set_seed(0)
config = LlamaConfig(
    vocab_size=100,
    hidden_size=32,
    intermediate_size=64,
    num_hidden_layers=2,
    num_attention_heads=4,
    num_key_value_heads=2,
    pad_token_id=0,
    tie_word_embeddings=True,
    use_cache=False,
)
lora = LoraConfig(
    task_type="CAUSAL_LM", r=4, lora_alpha=8, lora_dropout=0.1, target_modules=["q_proj", "v_proj"]
)
model = LlamaForCausalLM(config)
model.enable_input_require_grads()
model = get_peft_model(model, lora)

rows = []
for length in torch.randint(4, 17, (128,)).tolist():
    mask = (torch.arange(16) < length).long()
    ids = torch.randint(3, 100, (16,)) * mask
    labels = ids.masked_fill(mask == 0, -100)
    rows.append({"input_ids": ids, "attention_mask": mask, "labels": labels})

training_args = TrainingArguments(
    output_dir="out",
    max_steps=16,
    per_device_train_batch_size=4,
    gradient_accumulation_steps=2,
    gradient_checkpointing=not args.no_checkpointing,
    optim=args.optim,
    learning_rate=2e-3,
    lr_scheduler_type="cosine",
    logging_steps=4,
    save_strategy="no",
    report_to=[],
    **dict(args.set),
)
Trainer(model, training_args, train_dataset=rows).train()
torch.save(model.state_dict(), "final.pt")
