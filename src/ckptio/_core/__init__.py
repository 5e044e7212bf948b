"""What every other package builds on: dtypes, nodes, limits, errors, notes and options."""
