"""The checks of data-parallel training, whatever its launcher."""

from kit.checks.ranks.agreement import (
    RANK_CHECKS,
    against_single,
    matches_single,
    ranks_agree,
    shards,
)

__all__ = ["RANK_CHECKS", "against_single", "matches_single", "ranks_agree", "shards"]
