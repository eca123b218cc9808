"""The most that one request may hold, and all of an ingress's together, set well above what agents send.

`docs/api.md` lists them.
"""

BODY_BYTES = 32 << 20
JSON_DEPTH = 64
JSON_VALUES = 1 << 19  # In the fields that are read.
JSON_VALUES_WITH_IDS = 1 << 22  # Where one of those may be a list of token ids.
JSON_OBJECTS = 400_000  # Those that are strings, lists or objects, which take far more memory than their text.
MESSAGES = 32768
UNBROKEN_BYTES = 4 << 20  # Text that must be tokenised in one piece, which takes some hundred times its size.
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

BODY_S = 30.0  # For a body to arrive, plus a second for each BODY_BYTES_PER_S that has.
BODY_BYTES_PER_S = 16 << 10
UNREAD_S = 300.0  # A client that takes nothing for this long is cut off.
KEEP_ALIVE_S = 15.0  # The longest that a stream stays silent.
LARGE_BODY_BYTES = 2 << 20
ALL_BODIES_BYTES = 1 << 30  # Of the requests that are open.
ALL_UNREAD_BYTES = 512 << 20
