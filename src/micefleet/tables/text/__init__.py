"""Tables whose cells are text: CSV files and workbooks."""
