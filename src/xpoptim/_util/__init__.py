"""Small tools that know nothing of optimizers, arrays or frameworks."""
