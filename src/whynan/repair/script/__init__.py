"""Rerunning the user's whole script with edits, for `whynan fix`."""
