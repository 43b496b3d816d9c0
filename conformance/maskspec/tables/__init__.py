"""`audit` on a table: whether a feature reads later rows, or its own answer."""
