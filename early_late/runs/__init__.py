"""A run's folder: its identity, writing and reading it, TensorBoard and the console."""
