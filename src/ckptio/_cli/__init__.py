"""Arguments and rendering for the command line."""
