"""A whole cache, and its two algorithms: match and insert."""
