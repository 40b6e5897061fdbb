"""Finds a weight by the operation that uses it, where its module's class does not tell.

A rule stands in for one torch function. It is called as `rule(taps, function, *args, **kwargs)`,
and returns what the function would have, after showing `taps` each product with a weight.
"""
