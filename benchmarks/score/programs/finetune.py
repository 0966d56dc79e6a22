"""Fine-tunes a model of transformers with its Trainer."""

import argparse

import torch
import transformers as tf

parser = argparse.ArgumentParser()
parser.add_argument("model")
parser.add_argument("--optim", default="adamw_torch_fused")
parser.add_argument("--accumulate", type=int, default=1)
parser.add_argument("--pretrained", help="the weights' name on the hub")
parser.add_argument("--bf16", action="store_true")
args = parser.parse_args()
device = "cuda" if torch.cuda.is_available() else "cpu"
torch.manual_seed(0)


def tokens():
    return torch.randint(5, 60, (12,))


if args.model == "bert":
    model = tf.BertForSequenceClassification.from_pretrained(args.pretrained)
    model.bert.embeddings.requires_grad_(False)
    data = [{"input_ids": tokens() + 2000, "labels": row % 2} for row in range(128)]
elif args.model == "gpt2":
    model = tf.GPT2LMHeadModel(
        tf.GPT2Config(vocab_size=64, n_embd=32, n_layer=2, n_head=4, bos_token_id=1, eos_token_id=2)
    )
    data = [{"input_ids": (row := tokens()), "labels": row} for _ in range(128)]
elif args.model == "t5":
    model = tf.T5ForConditionalGeneration(
        tf.T5Config(
            vocab_size=64,
            d_model=32,
            d_kv=8,
            d_ff=64,
            num_layers=1,
            num_heads=4,
            decoder_start_token_id=0,
        )
    )
    data = [{"input_ids": tokens(), "labels": tokens()[:6]} for _ in range(128)]
elif args.model == "wav2vec2":
    config = tf.Wav2Vec2Config(
        vocab_size=12,
        hidden_size=32,
        num_hidden_layers=2,
        num_attention_heads=4,
        intermediate_size=64,
        conv_dim=(16, 16),
        conv_stride=(5, 4),
        conv_kernel=(10, 8),
        num_conv_pos_embeddings=8,
        num_conv_pos_embedding_groups=2,
        mask_time_length=2,
        ctc_loss_reduction="mean",
    )
    model = tf.Wav2Vec2ForCTC(config)
    model.freeze_feature_encoder()
    data = [
        {"input_values": torch.randn(800), "labels": torch.randint(1, 12, (5,))} for _ in range(128)
    ]

options = tf.TrainingArguments(
    "out",
    max_steps=14,
    per_device_train_batch_size=4,
    gradient_accumulation_steps=args.accumulate,
    warmup_steps=2,
    optim=args.optim,
    bf16=args.bf16,
    use_cpu=device == "cpu",
    report_to="none",
    save_strategy="no",
    disable_tqdm=True,
)
print(f"loss {tf.Trainer(model, options, train_dataset=data).train().training_loss:.4f}")
