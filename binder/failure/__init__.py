"""What happened, plus counters, plus settings, gives what to do next. Nothing here does I/O."""
