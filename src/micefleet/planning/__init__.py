"""Decisions made before the first sweep: methods, predictors, order, blocks and placement."""
