"""Measures kfacopt beside its rivals and peers. See docs/benchmarks.md."""
