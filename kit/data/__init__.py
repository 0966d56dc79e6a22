"""The one DataLoader factory."""

from kit.data.loader import make_loader, take_batches

__all__ = ["make_loader", "take_batches"]
