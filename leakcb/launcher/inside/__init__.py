"""What runs in each Python process of the job. `attach` starts it."""
