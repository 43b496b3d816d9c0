"""One forward pass that carries, for every element, the input steps that it can depend on."""
