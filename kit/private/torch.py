"""The private names of torch, but for its compiler's."""

from typing import Any

import torch
from torch._decomp import decomposition_table
from torch._functorch import apis, eager_transforms
from torch._subclasses import FakeTensorMode
from torch.jit._builtins import _find_builtin as find_builtin
from torch.jit._builtins import _get_builtin_table as get_builtin_table
from torch.jit._builtins import _register_builtin as register_builtin
from torch.nn.modules.batchnorm import _BatchNorm as BatchNorm
from torch.nn.modules.batchnorm import _NormBase as NormBase
from torch.nn.utils.stateless import _reparametrize_module as reparametrize_module
from torch.overrides import _get_current_function_mode_stack as get_current_function_mode_stack
from torch.overrides import _pop_mode as pop_function_mode
from torch.overrides import _push_mode as push_function_mode
from torch.utils._device import DeviceContext
from torch.utils._python_dispatch import (
    TorchDispatchMode,
    is_traceable_wrapper_subclass,
    transform_subclass,
)
from torch.utils._python_dispatch import _disable_current_modes as disable_current_modes
from torch.utils._python_dispatch import (
    _get_current_dispatch_mode_stack as get_current_dispatch_mode_stack,
)
from torch.utils._python_dispatch import _pop_mode as pop_dispatch_mode
from torch.utils._python_dispatch import _push_mode as push_dispatch_mode
from torch.utils._pytree import tree_flatten, tree_leaves, tree_map, tree_map_only, tree_unflatten
from torch.utils.data import _DatasetKind as DatasetKind
from torch.utils.data.dataloader import _BaseDataLoaderIter as BaseDataLoaderIter

DisableTorchFunction = torch._C.DisableTorchFunction
DispatchKey = torch._C.DispatchKey
DispatchKeySet = torch._C.DispatchKeySet
DisableAutocast = torch._C._DisableAutocast
SetExcludeDispatchKeyGuard = torch._C._SetExcludeDispatchKeyGuard
TorchDispatchModeKey = torch._C._TorchDispatchModeKey
are_functorch_transforms_active = torch._C._are_functorch_transforms_active
current_autograd_node = torch._C._current_autograd_node
current_graph_task_id = torch._C._current_graph_task_id
get_dispatch_mode = torch._C._get_dispatch_mode
has_storage = torch._C._has_storage
is_fwd_grad_enabled = torch._C._is_fwd_grad_enabled
check_and_unscale_ = torch._amp_foreach_non_finite_check_and_unscale_
foreach_mul_ = torch._foreach_mul_
foreach_norm = torch._foreach_norm
foreach_zero_ = torch._foreach_zero_
OpOverload = torch._ops.OpOverload
OpOverloadPacket = torch._ops.OpOverloadPacket
sample_dirichlet = torch._sample_dirichlet
standard_gamma = torch._standard_gamma
enter_autocast = torch.amp._enter_autocast
get_sequence_nr = torch.autograd._get_sequence_nr
ConvNd = torch.nn.modules.conv._ConvNd
DropoutNd = torch.nn.modules.dropout._DropoutNd


def default_store() -> Any:
    return torch.distributed.distributed_c10d._get_default_store()


def process_groups() -> dict[Any, str]:
    """Return each process group, with its name."""
    return dict(torch.distributed.distributed_c10d._world.pg_names)


def collectives_of(group: Any) -> int:
    """Return how many it has started. A back end that does not count raises."""
    return int(group._get_sequence_number_for_group())


def wait_tensor(tensor: torch.Tensor) -> None:
    torch.ops._c10d_functional.wait_tensor(tensor)


def cuda_architectures() -> str:
    return torch._C._cuda_getArchFlags() or ""


def is_built_for_xpu() -> bool:
    return bool(torch.xpu._is_compiled())


def has_amx(for_fp16: bool) -> bool:
    name = "_is_amx_fp16_supported" if for_fp16 else "_is_amx_tile_supported"
    return bool(getattr(torch.cpu, name, bool)())  # older releases use neither


def imitated_numpy() -> Any:
    import torch._numpy

    return torch._numpy
