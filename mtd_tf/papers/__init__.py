"""The two papers' protocols and published figures."""
