"""The public classes and functions, as wrappers of a Model and of the packages below."""
