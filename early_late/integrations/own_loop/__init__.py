"""Studies of the user's own training: a function in this process, or a script in its own."""

# Holds a script's trial, and the file for its report, as JSON.
ENVIRONMENT_VARIABLE = "EARLY_LATE_TRIAL"
