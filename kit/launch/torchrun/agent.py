"""torchrun itself. Arguments: a file for the ranks that died, and then torchrun's own."""

from __future__ import annotations

import json
import socket
import sys
from pathlib import Path


def main() -> None:
    del sys.path[0]  # this file's folder
    import torch
    from torch.distributed import TCPStore, run
    from torch.distributed.elastic.multiprocessing.errors import ChildFailedError

    deaths, arguments = Path(sys.argv[1]), sys.argv[2:]
    if "--nnodes=1" in arguments:
        # torchrun takes this store for its own, which would listen on every address.
        listener = socket.create_server(("127.0.0.1", 0))
        address, port = listener.getsockname()
        _store = TCPStore(
            address, port, is_master=True, wait_for_workers=False, multi_tenant=True,
            master_listen_fd=listener.detach(),
            use_libuv=torch.__version__ >= "2.8",  # before that, libuv takes no open socket
        )  # fmt: skip
        arguments = [f"--master-addr={address}", f"--master-port={port}", *arguments]
    try:
        run.run(run.parse_args(arguments))
    except ChildFailedError as error:
        rank, failure = error.get_first_failure()
        deaths.write_text(json.dumps([rank, failure.exitcode]))
        sys.exit(1)


if __name__ == "__main__":
    main()
