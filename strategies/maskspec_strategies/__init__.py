"""Cases: how each is built from a few whole-number choices, and how Hypothesis shrinks them."""
