"""From the bytes of a file, through its format, to the columns of a `Trace`."""
