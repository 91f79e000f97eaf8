"""Which rows belong together, and what that adds to each model."""
