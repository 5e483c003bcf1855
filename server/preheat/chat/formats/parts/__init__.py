"""The pieces that several reply formats are made of."""
