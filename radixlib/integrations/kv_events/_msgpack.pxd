# The batch with nil in place of each event's token ids. Those go into `tokens` as 32-bit words: an item for each event,
# None where it has no array of ids or of bigrams. Raises EventError unless the batch is whole and within the limits.
cdef bytes lift_tokens(bytes batch, list tokens)
