"""Commands about one job: `checkpoint`, `history`, `report`, `stacks` and `stop`."""
