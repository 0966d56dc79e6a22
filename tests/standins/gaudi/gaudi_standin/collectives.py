"""hccl, over gloo. Like the real one, it refuses tensors that are not on the card."""

import torch
import torch.distributed as dist
from torch._C._distributed_c10d import _create_work_from_future

from gaudi_standin import card
from gaudi_standin.kernels import map_tensors
from gaudi_standin.memory import on_host


class Hccl(dist.ProcessGroup):
    def __init__(self, store, rank, size, timeout):
        super().__init__(rank, size)
        self._gloo = dist.ProcessGroupGloo(store, rank, size, timeout)

    @property
    def _device_types(self):
        """Where torch puts the objects that it sends."""
        return [torch.device("hpu")]

    def getBackendName(self):
        return "hccl"

    def allreduce(self, tensors, opts=None):
        return self._run("allreduce", [tensors], opts or dist.AllreduceOptions())

    def broadcast(self, tensors, opts):
        return self._run("broadcast", [tensors], opts)

    def allgather(self, outputs, inputs, opts=None):
        return self._run("allgather", [outputs, inputs])

    def gather(self, outputs, inputs, opts):
        return self._run("gather", [outputs, inputs], opts)

    def barrier(self, opts=None):
        return self._run("barrier", [])

    def _run(self, name, tensors, *options):
        card.note(f"hccl {name}")
        getattr(self._gloo, name)(*map_tensors(tensors, _lend), *options).wait()
        future = torch.futures.Future()
        future.set_result(tensors[0] if tensors else [])
        return _create_work_from_future(future)


def _lend(tensor):
    if tensor.device.type != "hpu":
        raise RuntimeError(f"No backend type associated with device type {tensor.device.type}")
    return on_host(tensor)
