"""A user's model: names, live tensors, faithful copies and example calls."""
