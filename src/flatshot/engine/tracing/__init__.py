"""From the Python of one task to a checked program for many."""
