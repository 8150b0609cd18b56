"""Capture: see every op, label bad elements with their origins, and keep evidence of how they were made.

Nothing here decides whether a bad value matters, explains one, or reads the user's syntax.
"""
