"""Other people's optimizers: driving them, replaying recordings, and finding their formula."""
