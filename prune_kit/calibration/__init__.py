"""Label-free use of input batches: second-order scores, and a refit of the weights that stay."""
