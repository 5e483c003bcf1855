"""Where the decoder gets its tensors: one reader for each file format, and a random generator."""
