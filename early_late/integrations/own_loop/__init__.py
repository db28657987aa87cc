"""`diagnose()` for the user's own training function."""
