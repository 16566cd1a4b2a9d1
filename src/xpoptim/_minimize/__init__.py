"""Minimizing a function: L-BFGS, its line search, and the loop around them."""
