"""Other libraries, checked by the general laws. Each module's adapters double as examples."""
