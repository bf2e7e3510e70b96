"""The compiled building blocks. Nothing in here is public."""
