"""The built-in rules, one file per family. They use only what a user's own rule can use."""
