"""Exact rules that the rows keep: proposed on a sample, confirmed on all rows, then adopted."""
