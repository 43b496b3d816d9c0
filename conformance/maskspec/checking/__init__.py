"""Running a function against the laws of a contract."""
