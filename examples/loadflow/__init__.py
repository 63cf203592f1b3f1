"""Long jobs that fail, crash and get cancelled: a worker service, and a study service that orders the work."""
