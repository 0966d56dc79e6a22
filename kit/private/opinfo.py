"""PyTorch's own samples of its operators and optimizers. They need expecttest."""

from unittest import mock

import torch

# The import would ask a GPU for its capability, and no fork can use CUDA after that.
with mock.patch.object(torch.cuda, "is_available", lambda: False):
    from torch.testing._internal.common_device_type import onlyCUDA as only_cuda
    from torch.testing._internal.common_methods_invocations import op_db
    from torch.testing._internal.common_optimizers import optim_db

# The import also forbids changing a back end's flags, as TF32.
torch.backends.__allow_nonbracketed_mutation_flag = True  # type: ignore[attr-defined]
