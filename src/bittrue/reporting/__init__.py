"""The terminal and HTML forms of the records that `analysis` makes."""
