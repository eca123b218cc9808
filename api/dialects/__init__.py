"""The three HTTP dialects: their request types, and the writers of their replies."""
