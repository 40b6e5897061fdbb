"""Statistics, curvature and private training beside their peers, and particular models."""
