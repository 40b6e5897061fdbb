"""The optimizers: one base class that runs the step, and a small subclass for each curvature."""
