"""Following a request: its line in the log, its spans, and the counts that it adds to."""
