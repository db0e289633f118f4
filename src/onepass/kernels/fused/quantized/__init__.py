"""The products of quantized layers. Each reads the buffers of a plain layer in `onepass.quantization`."""
