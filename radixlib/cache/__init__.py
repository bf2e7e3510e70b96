"""The engine side: which of a prompt's KV pages are held already, and what to evict."""
