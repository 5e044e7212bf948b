"""Check a model from its headers. Each check gives notes, which plan, verify and scan share."""
