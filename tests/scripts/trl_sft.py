"""Supervised fine-tuning of a small Llama on prompts and completions, with TRL."""

import random

import torch
from datasets import Dataset
from tokenizers import Tokenizer, models, pre_tokenizers
from transformers import LlamaConfig, LlamaForCausalLM, PreTrainedTokenizerFast, set_seed
from trl import SFTConfig, SFTTrainer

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


data = Dataset.from_list([{"prompt": sentence(), "completion": sentence()} for _ in range(128)])
config = LlamaConfig(
    vocab_size=len(vocab),
    hidden_size=32,
    intermediate_size=64,
    num_hidden_layers=2,
    num_attention_heads=4,
    attention_dropout=0.1,
)
model = LlamaForCausalLM(config)

training_args = SFTConfig(
    output_dir="out",
    max_steps=16,
    per_device_train_batch_size=4,
    gradient_accumulation_steps=2,
    learning_rate=1e-3,
    bf16=False,
    logging_steps=4,
    save_strategy="no",
    report_to=[],
)
trainer = SFTTrainer(model, training_args, train_dataset=data, processing_class=tokenizer)
trainer.train()
torch.save(trainer.model.state_dict(), "final.pt")
