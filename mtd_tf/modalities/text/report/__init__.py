"""What text adds to an audit and its report."""
