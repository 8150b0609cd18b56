"""Findings as text and as HTML. Nothing here imports torch."""
