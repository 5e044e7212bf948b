"""Many conversions at once, on local processes or on Ray."""
