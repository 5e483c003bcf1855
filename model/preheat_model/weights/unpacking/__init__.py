"""One reader for each quantized format of safetensors files. Each gives `Quantized`, and rounds nothing."""
