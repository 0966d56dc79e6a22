"""The run folder of a job that is watched to its end. Standard library only.

Each process that trains keeps one `Part` current. `kit watch`, or else the first rank, merges them.
"""
