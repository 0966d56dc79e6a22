"""Counts the kit's false alarms on a corpus of right programs. See docs/score.md."""
