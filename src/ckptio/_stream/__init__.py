"""Read planning, bounded read-ahead, and export to numpy, Arrow and torch."""
