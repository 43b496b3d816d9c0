"""One report, for the terminal, pytest, JSON and HTML."""
