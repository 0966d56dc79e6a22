"""Environments: lock a stack, resolve a request against it, and build the result once."""

from kit.runner.stacks.building import build
from kit.runner.stacks.cache import cache_dir, cache_entries, clean_cache
from kit.runner.stacks.locking import lock
from kit.runner.stacks.model import (
    BuildError,
    CacheEntry,
    Environment,
    EnvironmentRequest,
    Overrides,
    Resolution,
    Sources,
    Stack,
    UnsupportedPlatformError,
)
from kit.runner.stacks.resolving import resolve
from kit.runner.stacks.saving import save_wheels

__all__ = [
    "BuildError",
    "CacheEntry",
    "Environment",
    "EnvironmentRequest",
    "Overrides",
    "Resolution",
    "Sources",
    "Stack",
    "UnsupportedPlatformError",
    "build",
    "cache_dir",
    "cache_entries",
    "clean_cache",
    "lock",
    "resolve",
    "save_wheels",
]
