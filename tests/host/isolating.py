"""Real systems that allow more or less of what isolation needs, as prefixes of a command."""

import subprocess

import pytest

_NO_MOUNTS = 'echo 0 > /proc/sys/user/max_mnt_namespaces && exec "$@"'
_GUARD = ["unshare", "-Ur", "sh", "-c", _NO_MOUNTS, "sh"]
_SYSTEMS = {
    "overlay": [],
    "user namespace": ["unshare", "-U", "--map-user=1000", "--map-group=1000"],
    "guard": _GUARD,
    "neither": [*_GUARD, "setarch", "i686"],
}


def system(name):
    if subprocess.run([*_GUARD, "true"], capture_output=True).returncode:
        pytest.skip("this machine allows no user namespace")
    return _SYSTEMS[name]


def contents(folder, but=()):
    """Every path below the folder, with its mode, and with a file's time and bytes."""
    paths = (p for p in folder.rglob("*") if p.relative_to(folder).parts[0] not in but)
    return {
        path: (
            path.lstat().st_mode,
            path.is_file() and (path.stat().st_mtime_ns, path.read_bytes()),
        )
        for path in paths
    }
