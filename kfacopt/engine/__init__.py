"""The only part that taps a model. It pairs each layer's input with the gradient at its output."""
