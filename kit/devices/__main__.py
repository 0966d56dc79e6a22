"""`python -m kit.devices NAME`: a small verified computation, as JSON, for `kit doctor`."""

from __future__ import annotations

import json
import sys
from typing import Any

from kit.devices import open_device
from kit.errors import KitError

# Float32 rounding in a product of this size is about 1e-7; bf16 or TF32 would give 1e-3.
_LIMIT = 1e-5


def probe(name: str) -> dict[str, Any]:
    try:
        device = open_device(name)
    except KitError as error:
        return {"ok": False, "cause": error.cause, "remedy": error.remedy}
    import torch

    def gradient(weight: torch.Tensor, inputs: torch.Tensor) -> torch.Tensor:
        loss = (inputs @ weight.requires_grad_()).tanh().square().sum()
        return torch.autograd.grad(loss, weight)[0]

    weight, inputs = torch.randn(2, 64, 64, generator=torch.Generator().manual_seed(0)) / 3
    truth = gradient(weight.double(), inputs.double())
    result = gradient(*device.prepare_batch((weight, inputs)))
    device.synchronize()
    distance = float((result.cpu() - truth).norm() / truth.norm())
    detail = f"A matrix product's gradient is {distance:.0e} from float64 (limit {_LIMIT:.0e})."
    if distance <= _LIMIT:
        return {"ok": True, "description": device.describe(), "detail": detail}
    return {"ok": False, "cause": detail, "remedy": "Look for a setting that lowers precision."}


if __name__ == "__main__":
    print(json.dumps(probe(sys.argv[1])))
