"""The account of a stage's growth: what each holder has gained and why, and what is left over."""
