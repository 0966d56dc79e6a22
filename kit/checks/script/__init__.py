"""Verdicts on a training script that was watched, and knows nothing of the kit."""
