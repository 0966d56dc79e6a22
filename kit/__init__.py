"""Does this set of pinned packages train models correctly on this device?"""

# Imported on the host and inside every stack, so it imports nothing itself.
__version__ = "0.1.0"
