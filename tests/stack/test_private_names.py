"""What the kit uses of other libraries beyond their public names. Run it first on a new release."""

import ast
import importlib.util
import pkgutil
from importlib import metadata
from pathlib import Path

import pytest
import torch
from torch.utils.data import DataLoader

import kit
from kit.devices import open_device
from kit.errors import InputError
from kit.launch.command import in_child

KIT = Path(kit.__file__).parent
LIBRARIES = {"dynamo": "torch", "xla": "torch_xla"}  # of the modules that are not named for theirs
# Members that are read from objects, or wrapped by name.
MEMBERS = {
    "torch.ones(1)": "_base _cdata _version _is_view _is_zerotensor _backward_hooks "
    "_post_accumulate_grad_hooks",
    "torch.ones(1).untyped_storage()": "_cdata",
    "(torch.ones(1, requires_grad=True) * 2).grad_fn": "_sequence_nr",
    "torch.ops.aten.add.Tensor": "_schema _overloadname",
    "torch.nn.Linear(1, 1)": "_parameters _buffers _modules _forward_hooks _forward_pre_hooks "
    "_backward_hooks _backward_pre_hooks _non_persistent_buffers_set _call_impl "
    "_compiled_call_impl",
    "torch.compile(torch.nn.Linear(1, 1))": "_orig_mod",
    "torch.compile(lambda: 0)": "_torchdynamo_orig_callable",
    "torch.optim.SGD([torch.ones(1)])": "_optimizer_step_pre_hooks _optimizer_step_post_hooks",
    "torch.optim.lr_scheduler.StepLR(torch.optim.SGD([torch.ones(1)]), 1)": "_last_lr _step_count "
    "_get_closed_form_lr",
    "torch.amp.GradScaler('cpu')": "_per_optimizer_states",
    "torch.autocast('cpu')": "_enabled",
    "torch.autograd": "_engine_run_backward",
    "type('F', (torch.autograd.Function,), {})": "_backward_cls",
    "torch.nn.utils.stateless": "_functional_call",
    "torch.distributed.distributed_c10d": "_update_default_pg _get_default_store _world",
    "torch.distributed.ProcessGroup": "_get_sequence_number_for_group",
    "DataLoader([0])": "_get_iterator _index_sampler",
    "iter(DataLoader([0]))": "_next_index _reset _collate_fn _num_workers _persistent_workers",
    "pkgutil.resolve_name('kit.private.torch:apis')": "vmap_impl",
    "pkgutil.resolve_name('kit.private.torch:eager_transforms')": "grad_and_value_impl "
    "_jvp_with_argnums",
    "pkgutil.resolve_name('transformers:PreTrainedModel')": "_set_gradient_checkpointing "
    "_supports_sdpa _no_split_modules",
}
XLA_BINDINGS = """_xla_all_reduce _xla_all_reduce_inplace _xla_step_marker _xla_real_devices
    _xla_set_default_device _xla_set_mat_mul_precision _xla_get_replication_devices_count
    _xla_runtime_is_initialized _get_xla_sharding_spec _get_local_shards"""


@pytest.mark.parametrize("in_xla", [False, pytest.param(True, marks=pytest.mark.xla)])
def test_they_all_resolve(in_xla):
    for module in pkgutil.iter_modules([KIT / "private"]):
        if importlib.util.find_spec(LIBRARIES.get(module.name, module.name)):
            importlib.import_module(f"kit.private.{module.name}")
    from kit.private import dynamo
    from kit.private import torch as private

    assert dynamo.cpp_compilers() and all(map(callable, dynamo.parts_of_a_backend()))
    assert private.imitated_numpy().zeros(1) == 0 and isinstance(private.process_groups(), dict)
    names = {"torch": torch, "DataLoader": DataLoader, "pkgutil": pkgutil}
    owners = [(eval(owner, names), members) for owner, members in MEMBERS.items()]
    if in_xla:
        owners.append((pkgutil.resolve_name("kit.private.xla:bindings"), XLA_BINDINGS))
    assert [m for owner, members in owners for m in members.split() if not hasattr(owner, m)] == []


def private_paths(tree):
    for node in ast.walk(tree):
        if isinstance(node, ast.ImportFrom):
            yield from (f"{node.module}.{alias.name}" for alias in node.names)
        elif isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.Attribute) and ast.unparse(node).startswith("torch"):
            yield ast.unparse(node).removeprefix("torch.ops.aten._")  # operators are public


def test_no_other_module_imports_one():
    found = [
        (file.name, path)
        for file in KIT.rglob("*.py")
        if file.parent.name != "private"
        for path in private_paths(ast.parse(file.read_text()))
        if any(part[:1] == "_" and part[-2:] != "__" for part in path.split("."))
    ]
    assert found == []


@pytest.mark.parametrize(
    "way_in",
    [lambda: kit.watch, lambda: open_device("cpu"), lambda: in_child.describe("cpu", 1, 0)],
)
def test_an_older_torch_is_refused(monkeypatch, way_in):
    monkeypatch.setattr(metadata, "version", lambda _: "2.4.1+cu121")
    with pytest.raises(InputError, match=r"torch 2.4.1\+cu121, and the kit needs 2.5 or later"):
        way_in()
