"""Datasets, as a training split and a held-out split."""
