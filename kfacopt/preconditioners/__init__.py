"""From A and B to a curvature estimate, and from a gradient to a direction. No hooks here."""
