"""Codecs: the one place that knows what kind of Gymnasium space an environment has.

Past a codec, categories count from 0, floats are float32, and bounded actions are in [-1, 1] units.
"""
