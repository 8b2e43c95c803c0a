"""Tunes whole PyTorch models for farm's own compiler. In records and pulled folders this tuner is named "relax"."""
