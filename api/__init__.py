"""The HTTP layer: three dialects over one request type and one event stream. It owns all text."""
