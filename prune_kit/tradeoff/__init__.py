"""The trade-off between speed and a metric: the search for it, its result and its page."""
