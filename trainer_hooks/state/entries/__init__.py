"""The items of a script's `state` dict: how each kind is encoded and loaded."""
