"""Show what pruning did: a before/after table, figures and an HTML page."""
