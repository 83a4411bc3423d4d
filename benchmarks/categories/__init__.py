"""One module for each category: a docstring whose first line is its title, `NEEDS_GPU`, and `run()`, yielding rows."""
