"""Where a failing step first goes wrong, and a script that shows it."""
