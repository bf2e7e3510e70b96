"""What the other parts share: argument checks, hashes, the warm-up, and the turns of a conversation."""
