"""Weights that are stored as codes with separate scales: how to recognise them, and their values."""
