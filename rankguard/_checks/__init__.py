"""The checks: what each rank gives to be compared, and what a difference means."""
