"""PyTorch's own samples of its operators and optimizers. They need expecttest."""

from unittest import mock

import torch

with (
    # The import would ask a GPU for its capability, and no fork can use CUDA after that.
    mock.patch.object(torch.cuda, "is_available", lambda: False),
    # It would also forbid setting a back end's flags, as an adapter does to turn TF32 off.
    mock.patch.object(torch.backends, "disable_global_flags", lambda: None),
):
    from torch.testing._internal.common_device_type import onlyCUDA as only_cuda
    from torch.testing._internal.common_methods_invocations import op_db
    from torch.testing._internal.common_optimizers import optim_db
    from torch.testing._internal.opinfo.core import UnaryUfuncInfo as UnaryUfuncInfo
