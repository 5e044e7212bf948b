"""Statistics, differences, views and plots."""
