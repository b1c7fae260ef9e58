"""Checks and times the forms that a computation can take on this device, and keeps the fastest."""
