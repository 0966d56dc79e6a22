"""A small Llama or BERT under the Trainer, with its defaults but for the switches given."""

import argparse

import torch
import transformers

parser = argparse.ArgumentParser()
parser.add_argument("model", choices=("llama", "bert"))
parser.add_argument("switches", nargs="*", help="of TrainingArguments, such as tf32")
parser.add_argument("--seed", type=int, default=0)
args = parser.parse_args()

transformers.set_seed(args.seed)
sizes = {"vocab_size": 128, "hidden_size": 128, "intermediate_size": 256, "pad_token_id": 0}
sizes |= {"num_hidden_layers": 2, "num_attention_heads": 4}
if args.model == "llama":
    model = transformers.LlamaForCausalLM(transformers.LlamaConfig(**sizes, num_key_value_heads=2))
else:
    model = transformers.BertForSequenceClassification(transformers.BertConfig(**sizes))

rows = []
for length in torch.randint(8, 33, (128,)).tolist():
    mask = (torch.arange(32) < length).long()
    ids = torch.randint(3, 128, (32,)) * mask
    ids[length - 1] = 2
    labels = ids.masked_fill(mask == 0, -100) if args.model == "llama" else length % 2
    rows.append({"input_ids": ids, "attention_mask": mask, "labels": labels})

training = transformers.TrainingArguments(
    output_dir="out",
    max_steps=14,
    save_strategy="no",
    report_to=[],
    seed=args.seed,
    use_cpu=not torch.cuda.is_available(),
    **dict.fromkeys(args.switches, True),
)
print("loss", transformers.Trainer(model, training, train_dataset=rows).train().training_loss)
