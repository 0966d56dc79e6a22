"""Fine-tune a small BERT classifier with the Trainer."""

import argparse

import torch
from transformers import BertConfig, BertForSequenceClassification, Trainer, TrainingArguments
from transformers.trainer_utils import set_seed

parser = argparse.ArgumentParser()
parser.add_argument("--accumulate", type=int, default=1)
parser.add_argument("--optim", default="adamw_torch_fused")
parser.add_argument("--workaround", action="store_true")
parser.add_argument("--bf16", action="store_true")
parser.add_argument("--evaluate", action="store_true")
parser.add_argument("--checkpointing", action="store_true")
args = parser.parse_args()

set_seed(0)
config = BertConfig(
    vocab_size=100, hidden_size=32, num_hidden_layers=2, num_attention_heads=2, intermediate_size=64
)
model = BertForSequenceClassification(config)
if args.workaround:
    model.accepts_loss_kwargs = False

rows = []
for length in torch.randint(6, 13, (272,)).tolist():
    mask = (torch.arange(12) < length).long()
    ids = torch.randint(1, 100, (12,)) * mask
    rows.append({"input_ids": ids, "attention_mask": mask, "labels": int(ids[0] > 50)})

training_args = TrainingArguments(
    output_dir="out",
    max_steps=16,
    per_device_train_batch_size=4,
    gradient_accumulation_steps=args.accumulate,
    gradient_checkpointing=args.checkpointing,
    optim=args.optim,
    learning_rate=1e-3,
    weight_decay=0.01,
    warmup_steps=2,
    bf16=args.bf16,
    use_cpu=args.bf16 and not torch.cuda.is_available(),  # bf16 is refused without a GPU otherwise
    eval_strategy="steps" if args.evaluate else "no",
    eval_steps=2,
    logging_steps=4,
    save_strategy="no",
    report_to=[],
)
trainer = Trainer(model, training_args, train_dataset=rows[:256], eval_dataset=rows[256:])
trainer.train()
torch.save(model.state_dict(), "final.pt")
