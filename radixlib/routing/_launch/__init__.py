"""A gateway's launch line, read into a configuration."""
