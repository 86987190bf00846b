"""A run's config: its sections, where its values come from, and what the data adds."""
