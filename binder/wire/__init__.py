"""Messages as bytes and back. Nothing here does I/O."""
