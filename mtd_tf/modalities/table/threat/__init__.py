"""Which rows an attacker may make, and how they are searched and bounded."""
