"""From gradients and curvature to new weights: the two forms of curvature, and the update rules."""
