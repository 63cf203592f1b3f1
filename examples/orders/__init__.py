"""Several types on one queue, a flaky payment call, a transaction per message, and a container."""
