"""Tools for the people who operate a broker."""
