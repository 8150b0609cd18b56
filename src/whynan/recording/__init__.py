"""Keeping a bounded record of a run's magnitudes, and warning when they grow toward an overflow."""
