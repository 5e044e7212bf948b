"""Plan a conversion, write it, resume it and verify it."""
