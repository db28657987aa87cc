"""Early and late dropout in Lightning, in Transformers, and in the user's own loop."""
