"""Shows a fault of torch's, without the kit: a bf16 Conv3d's weight gradient on two frames.

Rounding gives an error of 0.002. On a CPU with AVX-512's bf16, two frames give garbage.
"""

import torch

torch.manual_seed(0)
for frames in (1, 2, 3, 4):
    errors = []
    for _ in range(30):
        inputs, slopes = torch.randn(2, 2, 32, frames, 2, 2).bfloat16()
        found, right = (
            torch.nn.grad.conv3d_weight(
                inputs.to(dtype), (32, 32, 3, 1, 1), slopes.to(dtype), padding=(1, 0, 0)
            ).double()
            for dtype in (torch.bfloat16, torch.float64)
        )
        errors.append((found - right).norm() / right.norm())
    print(f"{frames} frames: the worst error is {torch.stack(errors).max():.2g}")
