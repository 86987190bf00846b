"""JSON, HTML and terminal views of an audit."""
