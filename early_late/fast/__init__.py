"""Quicker ways to train on a CPU. Everything works without this folder."""
