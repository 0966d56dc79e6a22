"""From catalogs, selectors and options to the jobs of a run."""
