"""Analysis models fitted to every completed table, and Rubin's rules."""
