"""The commands that look into a plan. Each prints what its namesake in `tools/audit` returns."""
