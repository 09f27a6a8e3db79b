"""Every limit on input. Each lies above real use and below where a dependency crashes or hangs."""

SCHEMA_BYTES = 4_000_000
SCHEMA_VALUES = 200_000
SCHEMA_NESTING = 100
REF_DEPTH = 500
DEFINITIONS = 5_000
OPTIONS = 20_000  # In an enum or a choice.
PROPERTIES = 2_000
BRANCHES = 1_000
LENGTH = 2**31 - 1  # minLength, minItems and the like. No output reaches a larger maximum.
EXACT_INTEGER = 2**53 - 1  # The engine holds numbers as doubles.
MULTIPLE_OF = 100_000
VALUE_NESTING = 200
NUMBER_DIGITS = 100  # Before the point, and after it. Without a limit, a model can loop on digits.

PATTERN_LENGTH = 16_384
PATTERN_REPEATS = 100_000  # The product of nested minimum counts.
PATTERN_NESTING = 200
PATTERN_SECONDS = 1.0  # For one match by a backtracking engine.

GRAMMAR_BYTES = 4_000_000
LARK_RULES = 5_000
LARK_NESTING = 28
GBNF_RULES = 2_000

SOURCE_CHARACTERS = 1_000_000  # For quotes.
STOP_STRINGS = 256
STOP_CHARACTERS = 1_000  # Of one.

VOCABULARY_SIZE = 2**20
TOKEN_BYTES = 1_024

CONTEXT = 2**24
PROMPT_CACHE_BYTES = 4_000_000_000  # In one folder. That is 30,000 tokens of an 8B model.
IMAGES = 64  # In one prompt.
IMAGE_PIXELS = 50_000_000  # Of one. A phone's largest usual photo has 48 million.
TEMPLATE_SECONDS = 5.0
TEMPLATE_BYTES = 1_000_000_000  # All that one rendering makes, kept or not; a sixteenth for one value.
TEMPLATE_REPEATS = 1_000_000  # For `*` and `**` in a chat template.

SKETCH_CHARACTERS = 6_000  # For a `shape`.
SHOWN_CHARACTERS = 400  # Of a pattern or a grammar that is its own `shape`.
CACHED_GRAMMARS = 128
FORCED_BYTES = 256  # Read ahead at a time. Longer than most keys, and about a millisecond of work.
COMPILE_SECONDS = 10.0  # Of processor time, for one constraint.
COMPILE_BYTES = 1_000_000_000  # For the engine.
STEP_SECONDS = 2.0  # Of processor time, for the engine's work on one token.
ENDING_SECONDS = 5.0  # Of processor time, for one search for an ending.
RETRIES = 64  # How often one output may go back after a deferred check fails.

CHOICES = 128  # Of one request to the server, as at OpenAI.
PARAMETERS = 256  # Of one request to the server. Each unknown one is compared with all of ours.
TOKENIZER_INPUT = 250_000  # Characters or ids, for the server's /tokenize and /detokenize.
STALL_SECONDS = 60  # A body of 8 MB takes that long at 1 Mbit/s.
SPARE_UPLOADS = 256  # Each may hold a whole body in memory.
