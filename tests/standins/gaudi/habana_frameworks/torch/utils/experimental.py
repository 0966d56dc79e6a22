"""What transformers and accelerate ask, to tell the first Gaudi from later ones."""

import enum as _enum

synDeviceType = _enum.Enum(
    "synDeviceType", ["synDeviceGaudi", "synDeviceGaudi2", "synDeviceGaudi3"]
)


def _get_device_type():
    return synDeviceType.synDeviceGaudi2
