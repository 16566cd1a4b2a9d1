"""A rule as data: traced to a graph, and split into passes. Nothing here needs an array."""
