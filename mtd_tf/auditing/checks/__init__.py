"""Whether an audit's figure can be trusted."""
