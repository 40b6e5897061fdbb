"""Time to a given loss, for kfacopt's optimizers and their rivals. See docs/benchmarks.md."""
