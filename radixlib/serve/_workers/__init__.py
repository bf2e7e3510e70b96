"""Which workers there are, how they are doing, and what each serves."""
