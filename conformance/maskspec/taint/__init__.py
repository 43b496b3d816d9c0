"""The trace, which follows what each element of each tensor may depend on, and its rules."""
