"""The rows of the workload `architectures`. kit.workloads.sweep runs them."""
