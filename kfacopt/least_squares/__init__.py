"""Exact Gauss-Newton steps for sums of squares."""
