"""With its stacks built, a run contacts nothing: every connection and bind is traced."""

import ipaddress
import re
import shutil
import subprocess
import sys

import pytest

pytestmark = pytest.mark.skipif(not shutil.which("strace"), reason="strace is not on PATH")

# In a network of its own, with nothing but loopback, so that a mistake goes nowhere.
CUT_OFF = ["unshare", "-rn", "sh", "-c", 'ip link set lo up && exec "$@"', "sh"]


def traced(command, folder):
    """The exit status, and each call that names an address other than loopback."""
    if subprocess.run([*CUT_OFF, "true"], capture_output=True).returncode:
        pytest.skip("this machine allows no network namespace")
    calls = "trace=connect,bind,listen,sendto,sendmsg,sendmmsg"
    strace = ["strace", "-f", "--seccomp-bpf", "-qq", "-s", "60", "-e", calls, "-o", "trace.txt"]
    status = subprocess.run([*CUT_OFF, *strace, *command], cwd=folder).returncode
    lines = (folder / "trace.txt").read_text(errors="replace").splitlines()
    return status, sorted(set(outside_calls(lines)))


def outside_calls(lines):
    """Ray finds a free port by binding port 0 and letting go. That counts only if it listens."""
    probes = {}
    for line in lines:
        thread, call = line.split(maxsplit=1)
        name, descriptor = re.match(r"(\w*)\(?(\d*)", call).groups()
        probe = probes.pop((thread, descriptor), None)
        if probe and name == "listen":
            yield probe
        elif is_outside(call) and name == "bind" and "htons(0)" in call:
            probes[thread, descriptor] = call
        elif is_outside(call):
            yield call


def is_outside(line):
    found = re.search(r'(?:inet_addr\(|inet_pton\(AF_INET6, )"([^"]+)"', line)
    address = found and ipaddress.ip_address(found[1].removeprefix("::ffff:"))
    # A local resolver would pass a look-up on.
    return bool(address) and (not address.is_loopback or "htons(53)" in line)


def test_the_trace_sees_a_child_that_listens_to_the_outside(tmp_path):
    listen = "import socket; socket.create_server(('0.0.0.0', 0))"
    status, [call] = traced(["sh", "-c", '"$0" -c "$1" & wait', sys.executable, listen], tmp_path)
    assert status == 0 and call.startswith("bind(")


@pytest.mark.slow("offline")
@pytest.mark.parametrize("suite", ["smoke", "ray"])
def test_a_suite_stays_on_loopback(tmp_path, suite):
    kit = [sys.executable, "-m", "kit"]
    for stack in ("stock", "xla"):
        subprocess.run([*kit, "build", stack], check=True)
    assert traced([*kit, "run", "--suite", suite], tmp_path) == (0, [])
