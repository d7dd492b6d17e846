"""Commands about this host: `daemon`, `config` and `doctor`."""
