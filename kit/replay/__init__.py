"""The core: record an optimizer step, replay it in float64 on the CPU, and compare.

    recorder ──► recording ──► twin ──► compare, updates ──► parity
    (hooks)      (plain data)  (CPU)    (errors and limits)  (all steps)

It knows no check, device or library by name. docs/checks.md gives the reasons.
"""
