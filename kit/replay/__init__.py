"""The core: record an optimizer step, replay it in float64 on the CPU, and compare."""
