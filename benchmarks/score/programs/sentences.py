"""Trains a sentence encoder or a cross-encoder with sentence-transformers."""

import argparse
import random

import sentence_transformers as st
import torch
from datasets import Dataset
from sentence_transformers import cross_encoder
from sentence_transformers.sentence_transformer import losses
from transformers import BertConfig, BertModel, BertTokenizer

parser = argparse.ArgumentParser()
parser.add_argument("loss")
parser.add_argument("--pretrained", help="the weights' name on the hub")
parser.add_argument("--bf16", action="store_true")
args = parser.parse_args()
device = "cuda" if torch.cuda.is_available() else "cpu"
torch.manual_seed(0)
random.seed(0)

words = ["the", "a", "cat", "dog", "sat", "ran", "on", "under", "mat", "tree", "red", "old"]
if not args.pretrained:
    vocabulary = {
        w: i for i, w in enumerate(["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", *words])
    }
    BertTokenizer(vocabulary).save_pretrained("encoder")
    BertModel(
        BertConfig(
            vocab_size=len(vocabulary),
            hidden_size=32,
            num_hidden_layers=2,
            num_attention_heads=4,
            intermediate_size=64,
        )
    ).save_pretrained("encoder")


def rows(*columns, score=False):
    data = {
        name: [" ".join(random.choices(words, k=random.randint(3, 8))) for _ in range(64)]
        for name in columns
    }
    return Dataset.from_dict(
        data | ({"score": [random.random() for _ in range(64)]} if score else {})
    )


settings = {
    "max_steps": 12,
    "per_device_train_batch_size": 4,
    "learning_rate": 2e-5,
    "warmup_steps": 2,
    "bf16": args.bf16,
    "use_cpu": device == "cpu",
    "report_to": "none",
    "save_strategy": "no",
    "disable_tqdm": True,
}
if args.loss == "cross":
    model = st.CrossEncoder("encoder", num_labels=1, device=device)
    options = cross_encoder.CrossEncoderTrainingArguments("out", **settings)
    trainer = cross_encoder.CrossEncoderTrainer(model, options, rows("query", "answer", score=True))
else:
    model = st.SentenceTransformer(args.pretrained or "encoder", device=device)
    ranking = losses.MultipleNegativesRankingLoss(model)
    loss, data = {
        "ranking": (ranking, rows("anchor", "positive")),
        "cached": (
            losses.CachedMultipleNegativesRankingLoss(model, mini_batch_size=2),
            rows("anchor", "positive"),
        ),
        "matryoshka": (losses.MatryoshkaLoss(model, ranking, [32, 16]), rows("anchor", "positive")),
        "triplet": (losses.TripletLoss(model), rows("anchor", "positive", "negative")),
        "cosent": (losses.CoSENTLoss(model), rows("first", "second", score=True)),
    }[args.loss]
    options = st.SentenceTransformerTrainingArguments("out", **settings)
    trainer = st.SentenceTransformerTrainer(model, options, data, loss=loss)
print(f"loss {trainer.train().training_loss:.4f}")
