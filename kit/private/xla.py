"""The private names of torch_xla."""

from torch_xla import _XLAC as bindings
from torch_xla._internal import tpu as tpu_host
