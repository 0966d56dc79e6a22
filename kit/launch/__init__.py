"""Launchers that run training in other processes. Each is imported by its own name."""
