"""Thins a grid of three or more parameters to cases in which every two values still meet."""

from itertools import combinations


def covering(items):
    """Return the set of pytest's items to run. A test with a smaller grid keeps all of its own."""
    by_test = {}
    for item in items:
        # A case that may be skipped must not stand in for one that runs.
        skips = [mark.args for mark in item.iter_markers() if mark.name.startswith("skip")]
        by_test.setdefault((item.nodeid.split("[")[0], *skips), {})[item] = _values(item)
    return {item for cases in by_test.values() for item in thinned(cases)}


def thinned(cases):
    """Take the case that has the most pairs of values not yet seen, until no pair is left."""
    if any(len(values) < 3 for values in cases.values()):
        return list(cases)
    unseen = {case: set(combinations(enumerate(values), 2)) for case, values in cases.items()}
    chosen = []
    while pairs := unseen[best := max(unseen, key=lambda case: len(unseen[case]))]:
        chosen.append(best)
        unseen = {case: others - pairs for case, others in unseen.items()}
    return chosen


def _values(item):
    """Identify the item's value along each axis: a `parametrize`, or a fixture with `params`."""
    params = item.callspec.params if hasattr(item, "callspec") else {}
    axes = [mark.args[0] for mark in item.iter_markers("parametrize")]
    axes = [axis.replace(" ", "").split(",") if isinstance(axis, str) else axis for axis in axes]
    axes += [[name] for name in params if not any(name in axis for axis in axes)]
    return [tuple(id(params[name]) for name in axis) for axis in axes]
