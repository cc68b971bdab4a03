"""Files for other programs and machines, each checked against the reference before it is handed over."""
