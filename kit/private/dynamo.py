"""The private names of torch.compile, which take a second to import."""

from typing import Any

from torch import _dynamo as package
from torch._dynamo import OptimizedModule, config, eval_frame, utils
from torch._dynamo.eval_frame import skip_code
from torch._dynamo.exc import SkipFrame


def parts_of_a_backend() -> tuple[Any, Any]:
    """Return `aot_autograd` and `make_boxed_func`, which take half a second more."""
    from torch._dynamo.backends.common import aot_autograd
    from torch._functorch.aot_autograd import make_boxed_func

    return aot_autograd, make_boxed_func


def cpp_compilers() -> list[str]:
    """Return those that Inductor would try."""
    from torch._inductor.config import cpp

    return [name for name in (cpp.cxx if isinstance(cpp.cxx, list | tuple) else [cpp.cxx]) if name]
