"""Lazy mode's weight sharing, as far as it shows: a weight changes its class at its first use."""

from torch import Tensor, nn


class HabanaParameterWrapper(nn.Parameter):
    @classmethod
    def __torch_function__(cls, func, types, args=(), kwargs=None):
        return super().__torch_function__(func, types, args, kwargs or {})


def register():
    look_up, make = nn.Module.__getattr__, nn.Parameter.__new__

    def converting(module, name):
        found = look_up(module, name)
        vars(module).setdefault("checked_parameters", set()).add(name)
        if type(found) is nn.Parameter:
            found.__class__ = HabanaParameterWrapper
        return found

    def making(cls, data=None, requires_grad=True):
        if isinstance(data, HabanaParameterWrapper):
            return Tensor._make_subclass(cls, data, requires_grad)
        return make(cls, data, requires_grad)

    nn.Module.__getattr__, nn.Parameter.__new__ = converting, making
