"""Trains a tiny model of diffusers."""

import argparse

import diffusers
import torch
from diffusers.training_utils import EMAModel, compute_snr
from torch.nn.functional import mse_loss

parser = argparse.ArgumentParser()
parser.add_argument("model")
parser.add_argument("--bf16", action="store_true")
args = parser.parse_args()
device = "cuda" if torch.cuda.is_available() else "cpu"
torch.manual_seed(0)

small = {"block_out_channels": (16, 32), "layers_per_block": 1, "norm_num_groups": 8}
schedule = diffusers.DDPMScheduler()
if args.model == "ddpm":
    model = diffusers.UNet2DModel(
        8,
        4,
        4,
        down_block_types=("DownBlock2D", "AttnDownBlock2D"),
        up_block_types=("AttnUpBlock2D", "UpBlock2D"),
        **small,
    )
elif args.model in ("text", "lora"):
    model = diffusers.UNet2DConditionModel(
        8,
        down_block_types=("CrossAttnDownBlock2D", "DownBlock2D"),
        up_block_types=("UpBlock2D", "CrossAttnUpBlock2D"),
        cross_attention_dim=16,
        attention_head_dim=2,
        **small,
    )
elif args.model == "dit":
    model = diffusers.DiTTransformer2DModel(
        2, 16, 4, 4, num_layers=2, sample_size=8, num_embeds_ada_norm=10
    )
elif args.model == "flow":
    model = diffusers.SD3Transformer2DModel(8, 2, 4, 2, 16, 2, 16, 32, 16, 4, 8)
else:
    kind = diffusers.AutoencoderKL if args.model == "vae" else diffusers.VQModel
    model = kind(4, 4, ("DownEncoderBlock2D",) * 2, ("UpDecoderBlock2D",) * 2, **small)
if args.model == "lora":
    from peft import LoraConfig

    model.requires_grad_(False)
    model.add_adapter(
        LoraConfig(
            r=4, init_lora_weights="gaussian", target_modules=["to_q", "to_k", "to_v", "to_out.0"]
        )
    )
model.to(device).train()
trained = [p for p in model.parameters() if p.requires_grad]
optimizer, average = torch.optim.AdamW(trained, 1e-4), EMAModel(trained)


def loss_of(clean, text):
    noise, times = torch.randn_like(clean), torch.randint(1000, (len(clean),), device=device)
    noisy = schedule.add_noise(clean, noise, times)
    if args.model == "ddpm":
        return mse_loss(model(noisy, times).sample, noise)
    if args.model == "dit":
        return mse_loss(model(noisy, times, times % 10).sample, noise)
    if args.model == "flow":
        share = torch.randn(len(clean), 1, 1, 1, device=device).sigmoid()
        velocity = model(
            clean.lerp(noise, share), text, text.mean(1), 1000 * share.flatten()
        ).sample
        return mse_loss(velocity, noise - clean)
    if args.model == "vae":
        posterior = model.encode(clean).latent_dist
        return (
            mse_loss(model.decode(posterior.sample()).sample, clean) + 1e-4 * posterior.kl().mean()
        )
    if args.model == "vq":
        result = model(clean)
        return mse_loss(result.sample, clean) + result.commit_loss.mean()
    errors = mse_loss(model(noisy, times, text).sample.float(), noise, reduction="none").mean(
        (1, 2, 3)
    )
    ratio = compute_snr(schedule, times)
    return (errors * ratio.clamp(max=5) / ratio).mean()


for _ in range(12):
    with torch.autocast(device, torch.bfloat16, enabled=args.bf16):
        loss = loss_of(torch.randn(2, 4, 8, 8).to(device), torch.randn(2, 5, 16).to(device))
    loss.backward()
    torch.nn.utils.clip_grad_norm_(trained, 1.0)
    optimizer.step()
    optimizer.zero_grad()
    average.step(trained)
    print(f"loss {loss.item():.4f}")
