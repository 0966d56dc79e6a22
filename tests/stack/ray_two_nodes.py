"""A two-node Ray cluster in network namespaces of its own, joined by a cable and nothing else.

Run as a script inside fresh user, network, mount and process namespaces, it builds the cluster and
lasts until its input ends. Everything in it ends with it.
"""

import os
import subprocess
import sys
from pathlib import Path

ADDRESSES = ["192.0.2.1", "192.0.2.2"]  # reserved for documentation
HEAD = f"{ADDRESSES[0]}:6379"
UNSHARE = "unshare --map-root-user --net --mount --pid --fork --kill-child --mount-proc".split()  # noqa: SIM905

# `ray start` joins a cluster only if it may also find its address by a route to a public one.
# So this process alone gets that leave, and is given its address instead.
RAY_START = """
import sys
from ray._private import ray_constants, services
address = sys.argv[sys.argv.index("--node-ip-address") + 1]
services.node_ip_address_from_perspective = lambda _=None: address
ray_constants.ENABLE_RAY_CLUSTER = True
from ray.scripts.scripts import main
main()
"""


def run(*command, **options):
    subprocess.run(command, check=True, stdin=subprocess.DEVNULL, stdout=sys.stderr, **options)


def main(folder):
    # Names are looked up here or nowhere.
    hosts = "".join(f"{a} node{n}\n::ffff:{a} node{n}\n" for n, a in enumerate(ADDRESSES))
    files = {"resolv.conf": "nameserver 127.0.0.1\n", "hosts": f"127.0.0.1 localhost\n{hosts}"}
    for name, text in files.items():
        (folder / name).write_text(text)
        if Path("/etc", name).exists():
            run("mount", "--bind", folder / name, f"/etc/{name}")
    other = subprocess.Popen(
        ["unshare", "--net", "sh", "-c", "echo; exec sleep infinity"], stdout=subprocess.PIPE
    )
    other.stdout.readline()
    run(*f"ip link add cable type veth peer name cable netns {other.pid}".split())
    for number, enter in enumerate([[], ["nsenter", f"--net=/proc/{other.pid}/ns/net"]]):
        address = ADDRESSES[number]
        for order in ("link set lo up", f"addr add {address}/24 dev cable", "link set cable up"):
            run(*enter, "ip", *order.split())
        assert not subprocess.check_output([*enter, "ip", "route", "show", "default"])
        head = ["--head", "--include-dashboard=false", f"--temp-dir={folder}/ray"]
        role = [f"--address={HEAD}"] if number else head
        resources = ["--num-cpus=1", "--object-store-memory=200000000", '--resources={"TPU": 0}']
        # The nodes lack the kit, and each has a folder in which a test can plant a package.
        (packages := folder / f"packages{number}").mkdir()
        start = [sys.executable, "-c", RAY_START, "start", "--node-ip-address", address]
        run(*enter, *start, *role, *resources, env=os.environ | {"PYTHONPATH": str(packages)})
    print("ready", flush=True)
    sys.stdin.read()


if __name__ == "__main__":
    main(Path(sys.argv[1]))
