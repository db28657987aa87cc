"""GDE and the other measures of a model's gradients."""
