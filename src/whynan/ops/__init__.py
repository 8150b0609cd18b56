"""What whynan knows about each op, and how a call of one is spelled in source code."""
