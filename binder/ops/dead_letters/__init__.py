"""Listing, replaying and purging dead letters."""
