"""The checks of data-parallel training.

Nothing here knows the launcher: each rank fills a `RankReport`, and the checks read those.
"""

from kit.checks.ranks.agreement import finite, ranks_agree, shards
from kit.checks.ranks.single import against_single, dropout, matches_single
from kit.checks.ranks.surveys import operator_table, operators

# Released notebooks declare these and record them one by one, so no name may join them.
RANK_CHECKS = ("ranks-agree", "matches-single", "shards")

__all__ = [
    "RANK_CHECKS", "against_single", "dropout", "finite", "matches_single", "operator_table",
    "operators", "ranks_agree", "shards",
]  # fmt: skip
