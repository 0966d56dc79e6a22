"""The check `operators`: a step's survey, its verdict and table, and reproducers."""
