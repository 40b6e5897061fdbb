"""From A and B to an estimate of the curvature. It knows no hook, schedule or update."""
