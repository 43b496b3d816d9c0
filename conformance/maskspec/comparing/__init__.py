"""`compare`: any function of a batch, against itself on one example or against another route."""
