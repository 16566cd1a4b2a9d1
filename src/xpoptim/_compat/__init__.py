"""Each framework's private names, and what differs between its releases: one file for each."""
