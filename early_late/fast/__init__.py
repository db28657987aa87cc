"""Quicker ways to train. Everything works without this folder."""
