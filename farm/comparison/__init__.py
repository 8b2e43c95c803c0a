"""Measures what winners do to an unchanged program, for `farm compare` and `farm optimize`."""
