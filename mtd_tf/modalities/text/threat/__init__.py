"""Which texts an attacker may write, and how they are searched."""
