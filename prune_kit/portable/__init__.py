"""The option `portable`: which cuts a Hugging Face config can describe, found by trying its fields."""
