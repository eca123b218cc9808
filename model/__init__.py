"""The models, as shared parts and a small spec for each family."""
