"""The one DataLoader factory. docs/data-loading.md describes it."""

from kit.data.loader import make_loader, take_batches
from kit.data.sharding import ShardSampler
from kit.data.trainer import ForkSafeLoaders

__all__ = ["ForkSafeLoaders", "ShardSampler", "make_loader", "take_batches"]
