"""What got worse between two runs, and whose change made it so."""
