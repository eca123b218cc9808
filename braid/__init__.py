"""Braid: an inference server for large sparse models, on Ray Serve."""
