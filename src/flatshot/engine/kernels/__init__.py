"""Layers written for many tasks at once and for second derivatives."""
