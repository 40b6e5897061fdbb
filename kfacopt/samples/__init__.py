"""Exact per-sample gradients, in factored form, for the statistics and for clipping."""
