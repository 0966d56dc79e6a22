"""Recording a loop that cannot be called again, such as a user's script or the Trainer.

    recorder ──► taping ──► tape ──► playback
    (steps)      (calls)    (data)   (a twin's program)

`stage` holds the modules and weights that a step used, under their `names`. `update` replays
the optimizer.
"""
