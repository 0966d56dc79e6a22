"""SyncBatchNorm under DDP. Its ranks talk through gloo, so they can share one GPU."""

import sys

import torch
from torch import distributed, nn
from torch.distributed.nn.functional import all_gather

distributed.init_process_group("gloo")
rank, device = distributed.get_rank(), "cuda:0" if torch.cuda.is_available() else "cpu"


def on_the_cpu(norm, inputs):
    """Stands in for torch's kernels, and like them refuses a reference."""
    assert inputs.dtype is torch.float32
    rows = torch.cat(all_gather(inputs))
    norm.num_batches_tracked += 1
    statistics = norm.running_mean, norm.running_var, True, 0.1, norm.eps
    result = torch.native_batch_norm(rows, norm.weight, norm.bias, *statistics)[0]
    return result.chunk(distributed.get_world_size())[rank]


if device == "cpu":
    nn.SyncBatchNorm.forward = on_the_cpu
    nn.parallel.DistributedDataParallel._passing_sync_batchnorm_handle = lambda *_: None
if "--wrong" in sys.argv:  # each rank keeps to its own rows
    nn.SyncBatchNorm.forward = nn.modules.batchnorm._BatchNorm.forward
torch.manual_seed(0)
layers = nn.Conv2d(3, 8, 3, bias=False), nn.SyncBatchNorm(8), nn.Tanh(), nn.Flatten()
model = nn.parallel.DistributedDataParallel(nn.Sequential(*layers, nn.Linear(288, 4)).to(device))
optimizer = torch.optim.SGD(model.parameters(), 0.01)
torch.manual_seed(rank + 1)
for _ in range(12):
    optimizer.zero_grad()
    model(torch.randn(8, 3, 8, 8).to(device)).square().mean().backward()
    optimizer.step()
distributed.destroy_process_group()
