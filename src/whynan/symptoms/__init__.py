"""Deciding where a bad value matters.

`policy` says what a symptom is, for the tracer and the watcher alike.
"""
