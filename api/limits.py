"""The most that one request may hold, set well above what agents send. `docs/api.md` lists them."""

BODY_BYTES = 32 << 20
JSON_DEPTH = 64
MESSAGES = 32768
UNBROKEN_CHARS = 4 << 20  # Text that must be tokenised in one piece, at some hundred bytes of memory a character.
TOOLS = 1024
TOOL_LOADS = 16384  # The times that a conversation loads or adds a tool.
NAME_CHARS = 256  # Of a tool.
SCHEMA_BYTES = 1 << 20  # One tool, schema, regex or grammar.
GRAMMAR_BYTES = 8 << 20  # The grammar built from all of them.
CHOICES = 128  # `n`.
SEQUENCES = 1024  # Prompts times `n`.
ECHOED = 4 << 20  # Prompt tokens that an answer repeats, times one more than the logprobs of each.
STOPS = 64
STOP_CHARS = 256
BAD_WORDS = 128
LOGIT_BIASES = 1024
