"""A stand-in for the names of Intel's Gaudi bridge, release 1.19. See `gaudi_standin`."""

from habana_frameworks import autoload as _autoload

_autoload.is_loaded = True

from habana_frameworks.torch import core, hpu  # noqa: E402, F401
from habana_frameworks.torch.distributed import hccl as _hccl  # noqa: E402, F401
