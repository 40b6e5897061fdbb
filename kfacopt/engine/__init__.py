"""The only owner of hooks. It pairs each layer's input with the gradient at its output."""
