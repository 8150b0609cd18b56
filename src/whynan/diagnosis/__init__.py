"""Evidence to a finding: `accounts` explains a source by itself, and `findings` joins it to a symptom."""
