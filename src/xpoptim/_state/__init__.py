"""What a step is given: trees of parameters, sparse gradients, and the state."""
