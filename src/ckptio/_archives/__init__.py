"""Where the members of zip and tar files lie, for the formats and for the stores alike."""
