"""From evidence to a finding: `explain_origin` says what made a value, and `link_symptom` how it did harm."""
