"""`Shards`: a stream whose parts the ranks read separately."""
