"""Operator replay: each call of a real step, repeated in float64 from the inputs that it had.

    recorder ──► calls ──► reference ──► allowance, measures ──► survey
    (a mode)     (host)    (float64)     (judging, by kind)      (plain data)

docs/operators.md gives the limits and their reasons.
"""
