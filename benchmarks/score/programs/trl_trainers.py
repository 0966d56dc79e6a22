"""Post-trains a tiny Qwen2 with one of TRL's trainers."""

import argparse
import random

import torch
import trl
from datasets import Dataset
from peft import LoraConfig
from tokenizers import Tokenizer, models, pre_tokenizers
from transformers import (
    AutoModelForCausalLM,
    AutoModelForSequenceClassification,
    PreTrainedTokenizerFast,
    Qwen2Config,
)

parser = argparse.ArgumentParser()
parser.add_argument("method")
parser.add_argument("--lora", action="store_true")
parser.add_argument("--accumulate", type=int, default=1)
parser.add_argument("--loss")
parser.add_argument("--bf16", action="store_true")
args = parser.parse_args()
device = "cuda" if torch.cuda.is_available() else "cpu"
torch.manual_seed(0)
random.seed(0)

words = [f"w{number}" for number in range(45)]
vocabulary = {word: index for index, word in enumerate(["<pad>", "<eos>", "<unk>", *words])}
splitter = Tokenizer(models.WordLevel(vocabulary, "<unk>"))
splitter.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
tokenizer = PreTrainedTokenizerFast(
    tokenizer_object=splitter,
    pad_token="<pad>",
    eos_token="<eos>",
    model_input_names=["input_ids", "attention_mask"],
)
config = Qwen2Config(
    vocab_size=48,
    hidden_size=32,
    intermediate_size=64,
    num_hidden_layers=2,
    num_attention_heads=4,
    num_key_value_heads=2,
    pad_token_id=0,
    eos_token_id=1,
)
for folder in ("student", "teacher"):
    AutoModelForCausalLM.from_config(config).save_pretrained(folder)
    tokenizer.save_pretrained(folder)


def text():
    return "".join(f" {word}" for word in random.choices(words, k=random.randint(3, 8)))


def rows(*columns):
    return Dataset.from_list([{name: text() for name in columns} for _ in range(128)])


def reward(completions, **_):
    return [sum(map(ord, completion)) % 7 / 7 for completion in completions]


model, data = AutoModelForCausalLM.from_pretrained("student"), rows("prompt", "chosen", "rejected")
settings, extras = {"loss_type": args.loss} if args.loss else {}, {}
if args.lora:
    extras["peft_config"] = LoraConfig(r=4, task_type="CAUSAL_LM")
if args.method == "SFT":
    data = rows("prompt", "completion")
elif args.method == "KTO":
    data = rows("prompt", "completion").add_column("label", [True, False] * 64)
elif args.method == "Reward":
    model = AutoModelForSequenceClassification.from_pretrained("student", num_labels=1)
elif args.method in ("GRPO", "RLOO"):
    data, extras["reward_funcs"] = rows("prompt"), reward
    settings |= {"num_generations": 4, "max_completion_length": 4}
elif args.method == "Distillation":
    data, extras["teacher_model"] = rows("prompt"), AutoModelForCausalLM.from_pretrained("teacher")
    settings["max_completion_length"] = 4
elif args.method == "ORPO":
    from trl.experimental import orpo as trl
elif args.method == "CPO":
    from trl.experimental import cpo as trl

options = getattr(trl, f"{args.method}Config")(
    "out",
    max_steps=12,
    per_device_train_batch_size=4,
    gradient_accumulation_steps=args.accumulate,
    learning_rate=1e-4,
    bf16=args.bf16,
    use_cpu=device == "cpu",
    report_to="none",
    save_strategy="no",
    disable_tqdm=True,
    **settings,
)
trainer = getattr(trl, f"{args.method}Trainer")(
    model=model, args=options, train_dataset=data, processing_class=tokenizer, **extras
)
print(f"loss {trainer.train().training_loss:.4f}")
