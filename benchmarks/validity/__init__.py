"""Bias, interval width and coverage against a known truth."""
