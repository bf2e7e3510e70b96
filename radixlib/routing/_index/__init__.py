"""What each worker holds, by what it was sent and by what it has announced."""
