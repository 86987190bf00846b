"""Lower bounds on the worst case: what no allowed input can do to a member, and so to the vote."""
