"""Changing a queue that holds messages. A queue's arguments are fixed, so it is emptied, deleted and declared again."""
