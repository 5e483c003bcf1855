"""Which KV is stored in which page, and who may use it. Needs no torch."""
