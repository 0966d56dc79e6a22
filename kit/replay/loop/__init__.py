"""Recording a loop that cannot be called again, such as a user's script or the Trainer.

    recorder ──► taping, between ──► writer ──► tape ──► playback
    (steps)      (models, the rest)             (data)   (a twin's program)

`stage` holds the modules and weights that a step used, under their `names`. `update` replays
the optimizer.
"""
