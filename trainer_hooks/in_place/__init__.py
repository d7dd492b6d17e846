"""Lets a trainer change its peers without ending, for `ftd run --in-place`.

No other job imports this package. `trainer_hooks.loop` decides when each part is used.
"""
