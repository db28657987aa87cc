"""Finished runs: measuring them again, predicting with them, and pruning them."""
