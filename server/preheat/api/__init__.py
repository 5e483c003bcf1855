"""HTTP: wire format in, wire format out."""
