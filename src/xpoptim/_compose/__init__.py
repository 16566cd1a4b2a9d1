"""Optimizers made of others: groups, wrappers and clipping."""
