"""Times kernels and checks their outputs, for all tuners."""
