"""Reading saved checkpoints without running their code, and judging the values in them."""
