"""binder inside a FastAPI application, on the server's own event loop."""
