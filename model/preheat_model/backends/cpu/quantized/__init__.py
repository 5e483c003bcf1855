"""Projections with weights that a checkpoint holds quantized. Each format gets machine code of its own."""
