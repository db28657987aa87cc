"""Models: our own small ones, the paper's from timm, and anybody else's."""
