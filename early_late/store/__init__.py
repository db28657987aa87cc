"""What is on disk: a run's folder and identity, a study's list of runs, and reports."""
