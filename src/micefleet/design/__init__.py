"""From columns to the numbers that models see."""
