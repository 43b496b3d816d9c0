"""Implementations in other languages: test vectors, and child processes."""
