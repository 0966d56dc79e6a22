"""Teach a small T5 to reverse a sequence, generating for evaluation on the way."""

import argparse

import torch
import transformers
from transformers import Seq2SeqTrainer, Seq2SeqTrainingArguments, T5Config

parser = argparse.ArgumentParser()
parser.add_argument("--accumulate", type=int, default=1)
args = parser.parse_args()

transformers.set_seed(0)
config = T5Config(
    vocab_size=64, d_model=32, d_kv=8, d_ff=64, num_layers=2, num_heads=4, decoder_start_token_id=0
)
model = transformers.T5ForConditionalGeneration(config)

rows = []
for length in torch.randint(3, 10, (264,)).tolist():
    words = torch.randint(2, 64, (length,)).tolist()
    padding = 9 - length
    rows.append(
        {
            "input_ids": [*words, 1] + [0] * padding,
            "attention_mask": [1] * (length + 1) + [0] * padding,
            "labels": [*reversed(words), 1] + [-100] * padding,
        }
    )


def first_word(result):
    return {"first_word": float((result.predictions[:, 1] == result.label_ids[:, 0]).mean())}


training_args = Seq2SeqTrainingArguments(
    output_dir="out",
    max_steps=16,
    per_device_train_batch_size=4,
    gradient_accumulation_steps=args.accumulate,
    learning_rate=1e-3,
    eval_strategy="steps",
    eval_steps=2,
    predict_with_generate=True,
    generation_max_length=10,
    logging_steps=4,
    save_strategy="no",
    report_to=[],
)
trainer = Seq2SeqTrainer(
    model, training_args, train_dataset=rows[8:], eval_dataset=rows[:8], compute_metrics=first_word
)
trainer.train()
torch.save(model.state_dict(), "final.pt")
