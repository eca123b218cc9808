"""What a caller's JSON Schema means, for the argument parser and the grammars."""
