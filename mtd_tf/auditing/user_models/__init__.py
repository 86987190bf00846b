"""Turns a ready model and data in memory into an audit's task: one input, one output and a threat."""
