"""Default runs on tables that are not straight lines, judged against the cells that were hidden."""
