"""Which attacks to run, exact scoring, self-checks and the result."""
