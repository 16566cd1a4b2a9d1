"""Optimizers as values, and the way from one to a job of the engine."""
