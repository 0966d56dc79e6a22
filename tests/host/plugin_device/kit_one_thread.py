"""The CPU, held to one thread."""

from kit.devices import Device


class OneThread(Device):
    name = "one-thread"

    @classmethod
    def environment(cls):
        return {"OMP_NUM_THREADS": "1"}

    def open(self, count):
        import torch

        torch.set_num_threads(1)
        return torch.device("cpu")

    def describe(self):
        import torch

        return super().describe() | {"hardware": f"CPU, {torch.get_num_threads()} thread"}
