"""Shows a fault of torch's, without the kit: a channels-last group norm of a constant input.

The CPU takes the variance as a difference of squares there. The usual layout is right.
"""

import torch
import torch.nn.functional as F

torch.manual_seed(0)
constant, slopes = torch.full((2, 8, 48, 48), 7.3), torch.randn(2, 8, 48, 48)


def gradient(inputs: torch.Tensor) -> torch.Tensor:
    inputs = inputs.detach().requires_grad_()
    return torch.autograd.grad(F.group_norm(inputs, 2), inputs, slopes.to(inputs.dtype))[0]


right = gradient(constant.double())
for layout in (torch.contiguous_format, torch.channels_last):
    found = gradient(constant.contiguous(memory_format=layout))
    print(f"{layout}: the error is {(found - right).norm() / right.norm():.2g}")
