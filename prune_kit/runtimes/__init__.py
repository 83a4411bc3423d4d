"""Where a model will run: the public `Runtime`, and one class for each that builds, runs and times a model."""
