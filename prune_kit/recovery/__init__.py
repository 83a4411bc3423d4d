"""Making up for a cut: the refit, and distillation."""
