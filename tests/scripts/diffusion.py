"""Train a small latent diffusion model behind a frozen VAE."""

import torch
from diffusers import AutoencoderKL, DDPMScheduler, UNet2DModel
from diffusers.training_utils import EMAModel
from torch.utils.data import DataLoader

torch.manual_seed(0)
device = "cuda" if torch.cuda.is_available() else "cpu"

vae = AutoencoderKL(
    down_block_types=("DownEncoderBlock2D",) * 2,
    up_block_types=("UpDecoderBlock2D",) * 2,
    block_out_channels=(8, 16),
    norm_num_groups=4,
).to(device)
vae.requires_grad_(False).eval()
unet = UNet2DModel(
    sample_size=8,
    in_channels=4,
    out_channels=4,
    down_block_types=("DownBlock2D", "AttnDownBlock2D"),
    up_block_types=("AttnUpBlock2D", "UpBlock2D"),
    block_out_channels=(16, 32),
    layers_per_block=1,
    norm_num_groups=4,
    dropout=0.1,
).to(device)
scheduler = DDPMScheduler(num_train_timesteps=1000)
ema = EMAModel(unet.parameters(), decay=0.99)
optimizer = torch.optim.AdamW(unet.parameters(), lr=1e-3)
loader = DataLoader(torch.rand(64, 3, 16, 16) * 2 - 1, batch_size=4, shuffle=True)

unet.train()
for step, images in enumerate(loader):
    with torch.no_grad():
        latents = vae.encode(images.to(device)).latent_dist.sample() * vae.config.scaling_factor
    noise = torch.randn_like(latents)
    timesteps = torch.randint(scheduler.config.num_train_timesteps, (len(latents),), device=device)
    prediction = unet(scheduler.add_noise(latents, noise, timesteps), timesteps).sample
    loss = torch.nn.functional.mse_loss(prediction, noise)
    loss.backward()
    torch.nn.utils.clip_grad_norm_(unet.parameters(), 1.0)
    optimizer.step()
    optimizer.zero_grad()
    ema.step(unet.parameters())
    print(f"step {step}: loss {loss.item():.4f}")

ema.copy_to(unet.parameters())
torch.save(unet.state_dict(), "final.pt")
