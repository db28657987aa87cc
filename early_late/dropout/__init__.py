"""Drop rates over time, and the places in a model that take them. Needs only torch."""
