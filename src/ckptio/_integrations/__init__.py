"""Hand a model to another library."""
