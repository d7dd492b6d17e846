"""The production core on a virtual network, store and clock."""
