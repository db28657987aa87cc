"""Studies of the user's own training: a function in this process, or a script in its own."""

ENVIRONMENT_VARIABLE = "EARLY_LATE_TRIAL"  # holds a script's trial and its folder, as JSON
REPORT_FILE = ".report.json"  # the script's answer, in that folder
