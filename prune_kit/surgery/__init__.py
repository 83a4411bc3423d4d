"""The Plan: its edits, its masks, and the check that the two agree."""
