"""Ray Train, on a private Ray or on the user's cluster."""
