"""The private names of accelerate."""

from accelerate.state import AcceleratorState

reset_state = AcceleratorState._reset_state
