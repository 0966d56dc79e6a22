"""The checks of a training step on one device."""
