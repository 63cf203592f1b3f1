"""binder beside its peers, on one broker. docs/performance.md gives the method."""
