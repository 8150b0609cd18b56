"""What whynan found, as frozen plain data, and its JSON form. Nothing here imports torch."""
