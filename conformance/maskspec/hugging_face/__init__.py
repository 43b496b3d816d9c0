"""Models of transformers: loading them, and wiring them up for `audit`."""
