"""Finding leaks in a model: perturbing, comparing, proving, shrinking, and the line at fault."""
