"""Running other people's code: isolation, variants, processes, and torch's private names."""
