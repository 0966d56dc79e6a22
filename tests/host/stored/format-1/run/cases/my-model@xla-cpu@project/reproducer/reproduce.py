"""Runs one module on a device and on the CPU in float64, from the same tensors.

Seen with torch 2.9.0, torch_xla 2.9.0.
Needs tensors.safetensors beside it. Exits 1 if the two differ by more than LIMIT.
"""

import os

os.environ.update({'PJRT_DEVICE': 'CPU', 'USE_TORCH_XLA': '1'})

import torch
import torch_xla

device = torch.device('xla:0')

import sys
from pathlib import Path

import torch
from safetensors.torch import load_file

HERE = Path(__file__).parent
TENSORS = load_file(HERE / "tensors.safetensors")
LIMIT = 0.0001  # on the L2 error, relative to the float64 result
BF16 = False


def make_module():
    return torch.nn.BatchNorm1d(64, eps=1e-05, momentum=0.1, affine=True, track_running_stats=True)


def saved(group):
    return {k[len(group) + 1 :]: t for k, t in TENSORS.items() if k.startswith(group + "/")}


def named(value, name=""):
    if isinstance(value, torch.Tensor):
        yield name, value
    elif isinstance(value, (dict, list, tuple)):
        for key, item in value.items() if isinstance(value, dict) else enumerate(value):
            yield from named(item, f"{name}.{key}" if name else str(key))


def run(on, exact):
    def move(tensor):
        return (tensor.double() if exact and tensor.is_floating_point() else tensor).to(on).clone()

    module = make_module().train()
    for name, tensor in [*module.named_parameters(), *module.named_buffers()]:
        tensor.data.copy_(saved("state")[name])
    module = (module.double() if exact else module).to(on)
    leaves = {name: move(tensor) for name, tensor in saved("input").items()}
    for name in ['0.0']:
        leaves[name].requires_grad_()
    inputs = {name: tensor.clone() for name, tensor in leaves.items()}
    args, kwargs = ((inputs['0.0'], ), {}, )
    torch.set_default_dtype(torch.float64 if exact else torch.float32)
    with torch.autocast(on.type, torch.bfloat16, enabled=BF16 and not exact):
        outputs = dict(named(module(*args, **kwargs)))
    torch.set_default_dtype(torch.float32)
    gradients = {n: move(g) for n, g in saved("output gradient").items() if n in outputs}
    if gradients:
        sum((outputs[name] * gradient).sum() for name, gradient in gradients.items()).backward()
    results = {f"output/{name}": tensor for name, tensor in outputs.items()}
    results |= {f"input gradient/{name}": tensor.grad for name, tensor in leaves.items()}
    results |= {f"own/{name}": p.grad for name, p in module.named_parameters(recurse=False)}
    results |= {f"own/{name}": buffer for name, buffer in module.named_buffers(recurse=False)}
    return {name: t.detach().cpu().double() for name, t in results.items() if t is not None}


def error(result, truth):
    return float((result.double() - truth).norm() / (truth.norm() or 1))


now, truth, recorded = run(device, False), run(torch.device("cpu"), True), saved("recorded")
print('1 (BatchNorm1d), forward')
print("'own' is a weight's gradient, or a buffer after the call.")
print(f"{'error against float64':40}{'now':>12}{'recorded':>12}")
wrong = False
for name, true in truth.items():
    # A gradient that is truly zero has no relative error.
    if name.startswith("own/") and true.norm() < 1e-9 * max(t.norm() for t in truth.values()):
        continue
    errors = [error(side[name], true) if name in side else float("nan") for side in (now, recorded)]
    differs = not errors[0] <= LIMIT
    wrong |= differs
    print(f"{name:40}{errors[0]:12.2e}{errors[1]:12.2e}{'  <- differs' if differs else ''}")
sys.exit(int(wrong))
