"""Pure data: dtypes, layout nodes, limits and errors."""
