"""Beyond its budget, the kit replays a few blocks of a step in place of the whole model."""
