"""The update rules, one to a file: from gradients and curvature to new weights."""
