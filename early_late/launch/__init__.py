"""Running many runs through Hydra's launchers: on this machine's cores and GPUs, or on Slurm."""
