"""Recorded calls, and running them again with changed operands."""
