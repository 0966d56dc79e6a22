"""From jobs to results: kernels, their supervision, and the verdict."""
