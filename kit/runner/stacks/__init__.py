"""Environments: lock a stack, resolve a request against it, and build the result once."""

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
]
