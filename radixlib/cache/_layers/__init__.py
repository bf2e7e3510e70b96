"""The optional parts of a cache: window KV, recurrent state, the host tier and the event log."""
