"""Runnable examples. Each folder is one."""
