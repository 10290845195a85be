"""Built-in environments for teams."""
