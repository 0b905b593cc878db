"""Encoders, heads and normalisers."""
