"""Compares a back end and its sampler with plain torch, on the hardware at hand."""
