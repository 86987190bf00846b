"""Training one member, plainly or against a threat, and many at once."""
