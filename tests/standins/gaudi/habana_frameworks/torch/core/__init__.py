from gaudi_standin import autocast as _autocast
from gaudi_standin import card as _card
from gaudi_standin import graphs as _graphs
from gaudi_standin import kernels as _kernels
from gaudi_standin import sharing as _sharing
from habana_frameworks.torch import hpu
from habana_frameworks.torch.utils.internal import is_lazy

from torch.utils import backend_registration as _registration


def mark_step(device_str="", sync=False):
    if is_lazy():
        _graphs.mark_step()


_registration._setup_privateuseone_for_python_backend("hpu", hpu)
_kernels.register()
_autocast.register()
if is_lazy():
    _sharing.register()
else:
    from habana_frameworks.torch.dynamo import compile_backend as _compile_backend  # noqa: F401
_card.note("import lazy" if is_lazy() else "import eager")
