"""Defines the stored records, what they mean for a task, and how they are shown. It needs no database."""
