"""One short file of data for each family of models. None needs torch."""
