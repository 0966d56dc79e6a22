"""Watches a job to its end, and changes nothing in it: `kit watch`, and `whole_run=True`."""
