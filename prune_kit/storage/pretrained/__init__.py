"""Hugging Face folders: writing a pruned model with `save_pretrained`, and opening it again."""
