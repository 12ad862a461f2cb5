"""The weights, inputs and incoming gradients of an example, all drawn from its seed."""
