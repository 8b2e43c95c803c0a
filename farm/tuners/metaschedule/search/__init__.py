"""Proposes candidates: first those that are already known, and then by evolution in MetaSchedule's design space."""
