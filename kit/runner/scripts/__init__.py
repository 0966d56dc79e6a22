"""Programs that the runner starts by their path. They import nothing from the kit."""
