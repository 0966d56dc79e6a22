"""Device memory is host memory under another label, which DLPack lets us change."""

import ctypes
import weakref

import torch

_CPU, _PRIVATE_USE = 1, 12  # DLPack's device types
_DEVICE_TYPE_OFFSET = ctypes.sizeof(ctypes.c_void_p)  # in DLTensor, after the data pointer
_capsule_pointer = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p)(
    ("PyCapsule_GetPointer", ctypes.pythonapi)
)

stats = {"Limit": 32 * 2**30, "InUse": 0, "MaxInUse": 0}


def on_host(tensor):
    """The same bytes, as a CPU tensor."""
    return _relabel(tensor, _CPU) if tensor.device.type == "hpu" else tensor


def on_device(tensor):
    """Takes over a new CPU tensor's bytes."""
    if tensor.dtype in (torch.float64, torch.complex128):
        raise RuntimeError(f"Gaudi has no {tensor.dtype}.")
    result = _relabel(tensor, _PRIVATE_USE)
    storage = result.untyped_storage()
    _count(storage.nbytes())
    weakref.finalize(storage, _count, -storage.nbytes())
    return result


def _count(size):
    stats["InUse"] += size
    stats["MaxInUse"] = max(stats["MaxInUse"], stats["InUse"])


def _relabel(tensor, device_type):
    capsule = torch._C._to_dlpack(tensor)
    address = _capsule_pointer(capsule, b"dltensor") + _DEVICE_TYPE_OFFSET
    ctypes.c_int32.from_address(address).value = device_type
    return torch._C._from_dlpack(capsule)
