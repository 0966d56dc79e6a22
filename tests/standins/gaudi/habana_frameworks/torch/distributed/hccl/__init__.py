import os as _os

from gaudi_standin.collectives import Hccl as _Hccl

import torch.distributed as _dist


def _choose_card():
    """The real bridge does this on import too, and fails alike."""
    rank, size = int(_os.environ.get("LOCAL_RANK", -1)), int(_os.environ.get("WORLD_SIZE", 1))
    if rank >= 0 and size > 1 and "HLS_MODULE_ID" not in _os.environ:
        cards = _os.environ.get("HABANA_VISIBLE_MODULES", "0,1,2,3,4,5,6,7").split(",")
        assert rank < len(cards), "HABANA_VISIBLE_MODULES has no card for this LOCAL_RANK."
        _os.environ["HLS_MODULE_ID"] = cards[rank]


_choose_card()
_dist.Backend.register_backend("hccl", _Hccl, devices=["hpu"])
