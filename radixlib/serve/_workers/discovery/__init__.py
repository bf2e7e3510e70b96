"""Where the list of workers comes from."""
