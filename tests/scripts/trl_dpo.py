"""Direct preference optimization of a small Llama, with TRL."""

import argparse
import copy
import random

import torch
from datasets import Dataset
from peft import LoraConfig
from tokenizers import Tokenizer, models, pre_tokenizers
from transformers import LlamaConfig, LlamaForCausalLM, PreTrainedTokenizerFast, set_seed
from trl import DPOConfig, DPOTrainer

parser = argparse.ArgumentParser()
parser.add_argument("--lora", action="store_true")
args = parser.parse_args()

set_seed(0)
words = [f"w{i}" for i in range(60)]
vocab = {word: i for i, word in enumerate(["<pad>", "<unk>", "</s>", *words])}
backend = Tokenizer(models.WordLevel(vocab, unk_token="<unk>"))
backend.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
tokenizer = PreTrainedTokenizerFast(
    tokenizer_object=backend, pad_token="<pad>", unk_token="<unk>", eos_token="</s>"
)


def sentence():
    return " " + " ".join(random.choices(words, k=random.randint(2, 8)))


rows = [{"prompt": sentence(), "chosen": sentence(), "rejected": sentence()} for _ in range(128)]
config = LlamaConfig(
    vocab_size=63, hidden_size=32, intermediate_size=64, num_hidden_layers=2, num_attention_heads=4
)
model = LlamaForCausalLM(config)

training_args = DPOConfig(
    output_dir="out",
    max_steps=16,
    per_device_train_batch_size=4,
    gradient_accumulation_steps=2,
    learning_rate=1e-3,
    bf16=False,
    save_strategy="no",
    report_to=[],
)
trainer = DPOTrainer(
    model,
    ref_model=None if args.lora else copy.deepcopy(model),
    args=training_args,
    train_dataset=Dataset.from_list(rows),
    processing_class=tokenizer,
    peft_config=LoraConfig(task_type="CAUSAL_LM", r=4, lora_dropout=0.1) if args.lora else None,
)
trainer.train()
torch.save(trainer.model.state_dict(), "final.pt")
