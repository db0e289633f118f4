"""Running passes on a device: packing, CUDA graphs, caches and the self-check."""
