"""The user's unlabelled data, how much of it each step may use, and what the dense model does on it."""
