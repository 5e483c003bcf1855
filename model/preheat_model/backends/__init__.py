"""The few operations that the decoder calls, once for each kind of device."""
