"""Errors, files, the console and randomness, for every other folder."""

import warnings

# Hydra 1.4, which Python 3.14 needs, deprecates three things for which 1.3 has no alternative.
warnings.filterwarnings(
    "ignore",
    message="(?s).*(version_base parameter is deprecated|execution.whitelist|replace=True)",
    module=r"early_late\.|hydra\._internal\.callbacks",
)
