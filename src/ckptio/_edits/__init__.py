"""Edits of a model: each takes one and returns one."""
