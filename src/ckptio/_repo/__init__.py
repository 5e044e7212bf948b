"""Classify a folder, open the model in it, and hold that model as a value."""
