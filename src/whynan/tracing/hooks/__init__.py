"""What the tracer needs to see besides ops. None of it does anything on a thread that is not traced."""
