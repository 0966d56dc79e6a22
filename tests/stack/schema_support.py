"""Seeded calls of aten's operators, drawn from their schemas, in every form of argument."""

import random
import re

import torch
from torch import Tensor

SHAPES = [(), (0,), (1,), (4,), (3, 3), (3, 3), (2, 4), (0, 3), (2, 3, 3)]
REALS = [torch.float32, torch.float32, torch.bfloat16, torch.float64]
# These trust their arguments: with or without the kit, they can crash or write a file.
UNCHECKED = r"""
    .*(conv|pool|rnn|lstm|gru|_norm|loss|sampler|quantiz|sparse|_bag|fbgemm|cudnn|miopen|mkldnn).*
    |.*(as_strided|resize|empty|unsafe|lu_|ldl_|ormqr|orgqr|householder|segment).*|set_?.*
    |slice_inverse|from_file"""


def operators():
    """Return each form of the operators that `torch` or a tensor offers."""
    schemas = [s for s in torch._C._jit_get_all_schemas() if s.name.startswith("aten::")]
    known = set(torch._C._dispatch_get_all_op_names())
    found = []
    for schema in schemas:
        name, form = schema.name.removeprefix("aten::"), schema.overload_name
        is_public = not name.startswith("_") and (hasattr(Tensor, name) or name in vars(torch))
        is_wanted = is_public or name.startswith("_foreach_")
        has_kernel = f"{schema.name}.{form}".removesuffix(".") in known
        if is_wanted and has_kernel and not re.fullmatch(UNCHECKED, name, re.VERBOSE):
            op = getattr(getattr(torch.ops.aten, name), form or "default")
            if not op.has_kernel_for_dispatch_key(torch._C.DispatchKey.CompositeImplicitAutograd):
                found.append(op)  # a recorder sees the others as several of these
    return sorted(found, key=str)


class Draw:
    """One call. The same operator and seed give the same arguments, in new memory."""

    def __init__(self, op, seed):
        self.op, self.dice = op, random.Random(f"{op} {seed}")
        self.numbers = torch.Generator().manual_seed(self.dice.getrandbits(32))
        self.shape, self.count = self.dice.choice(SHAPES), self.dice.randint(1, 3)
        self.dtype = self.dice.choice([*REALS, torch.int64, torch.bool, torch.complex64])
        self.args, self.kwargs, by_name = [], {}, False
        for argument in op._schema.arguments:
            if argument.has_default_value() and self.dice.random() < 0.5:
                by_name = True
                continue
            value = self._value(str(argument.real_type), argument)
            by_name |= argument.kwarg_only or (argument.name != "self" and self.dice.random() < 0.2)
            if by_name:
                self.kwargs[argument.name] = value
            else:
                self.args.append(value)

    def __call__(self):
        return self.op(*self.args, **self.kwargs)

    def _value(self, kind, argument):
        choice = self.dice.choice
        if inner := re.fullmatch(r"Optional\[(.*)\]", kind):
            return choice([None, self._value(inner[1], argument)])
        if inner := re.fullmatch(r"List\[(.*)\]", kind):
            count = self.dice.randint(1, 2) if "int" in inner[1].lower() else self.count
            return [self._value(inner[1], argument) for _ in range(count)]
        if kind == "Tensor":
            return self._tensor(argument)
        whole = [0, -1] if "dim" in argument.name else [1, 2, 3]
        return choice(
            {
                "int": whole,
                "SymInt": whole,
                "number": [2, 0.3, -1.5, 1],
                "float": [0.25, 1.0],
                "bool": [False, True],
                "ScalarType": [self.dtype, torch.float32],
                "Device": [torch.device("cpu")],
                "str": ["sum", "mean", "floor", "none", "add"],
            }.get(kind, [None])
        )

    def _tensor(self, argument):
        dtype, shape = self.dtype, self.shape
        if re.search("ind(ex|ices)", argument.name):
            dtype, shape = torch.int64, self.dice.choice([shape, shape[:1]])
        elif argument.name in ("mask", "condition"):
            dtype = torch.bool
        elif argument.name != "self" and self.dice.random() < 0.1:
            shape = ()
        if argument.is_out and self.dice.random() < 0.5:
            return torch.zeros(0, dtype=dtype)  # which the operator resizes
        wide = torch.complex64 if dtype.is_complex else torch.float32
        values = torch.randn(*shape, 2, generator=self.numbers, dtype=wide)
        if not (dtype.is_floating_point or dtype.is_complex):
            values = (values.abs() * 2).clamp(max=2).floor()
        strided = values.to(dtype)[..., 1]
        turned = strided.mT.contiguous().mT if len(shape) > 1 else strided
        return self.dice.choice([strided, turned, strided.clone(), strided.clone().conj()])
