"""Proposing candidates: what is already known first, then evolution in MetaSchedule's spaces."""
