"""One optimizer behind each framework's own interface."""
