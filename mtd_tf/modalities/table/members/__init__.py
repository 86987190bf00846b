"""The networks that read a table: ours, and a user's own."""
