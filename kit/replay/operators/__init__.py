"""Operator replay: each call of a real step, repeated in float64 from the inputs that it had.

    recorder ──► calls ──► reference ──► allowance, measures ──► survey
    (a mode)     (host)    (float64)     (judging, by kind)      (plain data)

Only the user's own call may raise. `Examiner.containing` keeps all else out of their step.

docs/operators.md gives the limits and their reasons.
"""
