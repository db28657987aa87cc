"""Errors, files, the console and randomness, for every other folder."""

import warnings

# A `_target_` may be any code of the user's, so we can give Hydra no list of the allowed ones.
warnings.filterwarnings(
    "ignore", message="(?s).*execution.whitelist", module=r"early_late\.|hydra\._internal\."
)
