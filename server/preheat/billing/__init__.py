"""Prices, receipts, pins and keys. Money is a whole number of pico-dollars."""
