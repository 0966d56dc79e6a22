"""Shows a fault of torch's, without the kit: a bf16 layer norm's bias gradient over many rows.

The right gradient is the sum of the rows. The CPU adds them up in bf16, where 256 + 1 is 256.
"""

import torch

torch.set_num_threads(1)
for rows in (256, 1024, 8192):
    norm = torch.nn.LayerNorm(32)
    norm(torch.randn(rows, 32).bfloat16()).sum().backward()
    print(f"{rows} rows: the gradient is {norm.bias.grad[0]:g}, and should be {rows}")
