"""Caffe2's `Lars` operator. It keeps no state, so the dialect's function is all of it."""

from xpoptim.like.caffe2 import lars

__all__ = ["lars"]
