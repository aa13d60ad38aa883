"""What to do about a finding: the schema of a policy, its loading, and the actions."""
