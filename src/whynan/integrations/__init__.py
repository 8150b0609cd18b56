"""whynan inside other tools. Each module imports its tool, and is itself imported only on request."""
