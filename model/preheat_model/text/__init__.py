"""Between text and tokens. Needs no torch."""
