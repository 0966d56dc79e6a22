"""Every operator on `hpu`: checked as a card would check it, then run by the CPU's kernel."""

import contextlib
import functools

import torch
from torch.optim.optimizer import register_optimizer_step_post_hook

from gaudi_standin import card, graphs
from gaudi_standin.memory import on_device, on_host

generator = torch.Generator()

_CPU = torch._C.DispatchKeySet(torch._C.DispatchKey.CPU)
# Their generic kernels end in an operator that each back end must supply.
_WITHOUT_CPU_KERNEL = ["aten::convolution", "aten::convolution_backward"]
_TAKE_CPU_INDICES = {"aten::index", "aten::_index_put_impl_"}
_library = torch.library.Library("aten", "IMPL")


def register():
    has_kernel = torch._C._dispatch_has_kernel_for_dispatch_key
    names = [
        name
        for name in torch._C._dispatch_get_all_op_names()
        if name.startswith("aten::") and has_kernel(name, "CPU")
    ]
    kernels = {name: functools.partial(_run, name) for name in names + _WITHOUT_CPU_KERNEL}
    kernels |= {"aten::_copy_from": _copy_from, "aten::resize_": _resize}
    for name, kernel in kernels.items():
        _library.impl(name, kernel, "PrivateUse1")
    # A back end that is written in Python cannot have an allocator for pinned memory.
    _library.impl("_pin_memory", lambda tensor, device=None: tensor.clone(), "CPU")
    register_optimizer_step_post_hook(_note_update)


@functools.cache
def operator(name):
    base, _, overload = name.removeprefix("aten::").partition(".")
    return getattr(getattr(torch.ops.aten, base), overload or "default")


def map_tensors(value, change):
    if isinstance(value, torch.Tensor):
        return change(value)
    if isinstance(value, dict):
        return {key: map_tensors(item, change) for key, item in value.items()}
    if type(value) in (list, tuple):
        return type(value)(map_tensors(item, change) for item in value)
    return value


def _run(name, /, *args, **kwargs):
    op = operator(name)
    if op.is_view or op._schema.name in ("aten::set_", "aten::is_set_to"):
        return op.redispatch(_CPU, *args, **kwargs)  # these never touch the bytes
    card.take()
    originals = {}

    def lend(tensor):
        if tensor.device.type != "hpu":
            if tensor.dim() and op._schema.name not in _TAKE_CPU_INDICES:
                raise RuntimeError(
                    f"Expected all tensors to be on the HPU device, but {name} got one on "
                    f"{tensor.device}."
                )
            return tensor
        # An empty tensor may be an `out`, which the kernel must be able to grow.
        lent = on_host(tensor) if tensor.numel() else torch.empty_like(tensor, device="cpu")
        originals[id(lent)] = tensor
        return lent

    def give_back(result):
        original = originals.get(id(result))
        if original is None:
            return on_device(result)
        if original.shape != result.shape:
            _point_at(original, on_device(result))
        return original

    args, kwargs = map_tensors((args, kwargs), lend)
    if "device" in kwargs:
        kwargs["device"] = torch.device("cpu")
    graphs.trace(name, originals.values())
    card.note("compute" if torch._C._current_graph_task_id() == -1 else "backward")
    if name == "aten::_local_scalar_dense":
        graphs.run_pending()
    is_random = torch.Tag.nondeterministic_seeded in op.tags
    with _own_random_numbers() if is_random else contextlib.nullcontext():
        results = op(*args, **kwargs)
    return map_tensors(results, give_back)


@contextlib.contextmanager
def _own_random_numbers():
    hosts = torch.get_rng_state()
    torch.set_rng_state(generator.get_state())
    try:
        yield
    finally:
        generator.set_state(torch.get_rng_state())
        torch.set_rng_state(hosts)


def _copy_from(source, target, non_blocking=False):
    if target.device.type == "cpu":
        graphs.run_pending()
    on_host(target).copy_(on_host(source))
    return target


def _resize(tensor, size, *, memory_format=None):
    fresh = torch.empty(size, dtype=tensor.dtype, memory_format=memory_format)
    if fresh.numel() <= tensor.numel():
        return torch.ops.aten.resize_.default.redispatch(
            _CPU, tensor, size, memory_format=memory_format
        )
    fresh.as_strided([tensor.numel()], [1]).copy_(on_host(tensor).flatten())
    return _point_at(tensor, on_device(fresh))


def _point_at(tensor, other):
    return torch.ops.aten.set_.source_Storage_storage_offset.redispatch(
        _CPU, tensor, other.untyped_storage(), 0, other.shape, other.stride()
    )


def _note_update(optimizer, *_):
    if optimizer.param_groups[0]["params"][0].device.type == "hpu":
        card.note("update")
