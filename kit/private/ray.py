"""The private names of Ray."""

from ray._private.state import available_resources_per_node
