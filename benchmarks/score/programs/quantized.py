"""Trains a small network with one of torchao's kinds of quantized training."""

import argparse

import torch
from torch import nn
from torchao import optim, quantization
from torchao.prototype import quantized_training
from torchao.quantization import qat

parser = argparse.ArgumentParser()
parser.add_argument("kind")
parser.add_argument("--bf16", action="store_true")
args = parser.parse_args()
device = "cuda" if torch.cuda.is_available() else "cpu"
torch.manual_seed(0)


class LowRank(nn.Module):
    def __init__(self, frozen):
        super().__init__()
        from torchao.quantization import to_nf4

        self.frozen = nn.Parameter(to_nf4(frozen.weight.detach(), 32, 16), requires_grad=False)
        self.down, self.up = nn.Linear(64, 4, bias=False), nn.Linear(4, 128, bias=False)
        nn.init.zeros_(self.up.weight)

    def forward(self, inputs):
        from torchao.quantization.quantize_.workflows.nf4.nf4_tensor import linear_nf4

        return linear_nf4(inputs, self.frozen) + self.up(self.down(inputs))


model = nn.Sequential(nn.Linear(64, 128, bias=False), nn.GELU(), nn.Linear(128, 32, bias=False)).to(
    device
)
if args.kind == "nf4":
    model[0] = LowRank(model[0]).to(device)
elif args.kind == "qat":
    activations = qat.IntxFakeQuantizeConfig(torch.int8, "per_token", is_symmetric=False)
    weights = qat.IntxFakeQuantizeConfig(torch.int4, group_size=32)
    quantization.quantize_(
        model, qat.QATConfig(activation_config=activations, weight_config=weights, step="prepare")
    )
elif args.kind == "int8_weights":
    quantization.quantize_(model, quantized_training.int8_weight_only_quantized_training())
elif args.kind == "int8_mixed":
    quantization.quantize_(model, quantized_training.Int8MixedPrecisionTrainingConfig())
elif args.kind == "bitnet":
    quantization.quantize_(model, quantized_training.bitnet_training())
elif args.kind == "float8":
    from torchao import float8

    float8.convert_to_float8_training(model, config=float8.Float8LinearConfig(emulate=True))
kind = optim._AdamW if args.kind == "int8_weights" else torch.optim.AdamW
optimizer = kind([p for p in model.parameters() if p.requires_grad], 1e-3)

for _ in range(12):
    inputs = torch.randn(32, 64).to(device)
    with torch.autocast(device, torch.bfloat16, enabled=args.bf16):
        loss = nn.functional.cross_entropy(model(inputs), inputs[:, :32].argmax(1))
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()
    print(f"loss {loss.item():.4f}")
