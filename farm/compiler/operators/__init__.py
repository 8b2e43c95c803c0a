"""Defines the built-in operators that a campaign names with `op:`.

An operator appears in three files: `catalog` has its shape and options, `functions` its TVM function, and `pytorch` its
expected output and its baselines. A new operator needs an entry in each.
"""
