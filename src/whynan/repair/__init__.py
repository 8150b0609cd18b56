"""From a finding to edits of the user's source, and trying them."""
