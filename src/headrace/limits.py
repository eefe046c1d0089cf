"""How large a request may be, on every protocol. docs/operations.md lists the main limits."""

MAX_HEAD_BYTES = 64 << 10  # the request line and the headers
MAX_BODY_BYTES = 16 << 20
MAX_SILENCE_SECONDS = 60  # for a whole head, and between two pieces of a body

# Of a body, and of JSON inside one of its strings.
MAX_JSON_DEPTH = 100
MAX_JSON_VALUES = 2_000_000
MAX_JSON_PARTS = 500_000  # strings, keys, objects and arrays, which cost several times what a number does

MAX_MESSAGES = 10_000
MAX_TOOLS = 1024
MAX_CONSTRAINT_CHARACTERS = 128_000
MAX_TOOLS_CHARACTERS = 1000 * MAX_TOOLS  # of the names and parameters of the tools that a reply has to choose from
MAX_GRAMMAR_SECONDS = 3  # of CPU time, to compile one constraint
MAX_GRAMMAR_BYTES = 512 << 20  # likewise
MAX_GRAMMAR_SECONDS_PER_TOKEN = 0.01  # of CPU time, on average
MAX_GRAMMAR_CACHE_BYTES = 128 << 20
MAX_TENANT_GRAMMAR_BYTES = MAX_GRAMMAR_BYTES + MAX_GRAMMAR_CACHE_BYTES  # of the large grammars that one tenant holds
MAX_TEMPLATE_SECONDS = 2  # of CPU time
MAX_SALT_LENGTH = 128

LOWEST_TOP_P = 1e-5  # stands for 0, in the protocols that allow it
MAX_CHOICES = 128
MAX_CHOICES_IN_ALL = 2048  # prompts times `n`
MAX_STOP_STRINGS = 64
MAX_UNLIMITED_LOGPROBS = 1024  # what `--max-logprobs -1` stands for, since a step's memory is planned for it
MAX_STOP_LENGTH = 1024
MAX_LISTED_TOKENS = 1024  # in `stop_token_ids`, and in `logprob_token_ids`
MAX_BIASED_TOKENS = 32_768
MAX_ALLOWED_TOKENS = 262_144
MAX_BAD_WORDS = 256
MAX_BAD_WORD_LENGTH = 128
MAX_PATTERN_TOKENS = 1024  # in `repetition_detection`
MAX_PROMPT_ENTRIES = 4_000_000  # tokens of prompts that a reply repeats, with their alternatives

MAX_INPUTS = 2048  # texts to embed or classify, or pairs to score
MAX_INPUT_TOKENS = 512 * MAX_INPUTS  # of all those together
MAX_INPUT_CHARACTERS = 32_000_000  # likewise, with a query or a prompt counted each time that it is used

# Of gRPC streams: the requests in flight, with the responses that they may yet be owed.
MAX_STREAM_REQUESTS = 2048
MAX_STREAM_BYTES = 64 << 20
MAX_TENANT_STREAM_BYTES = 256 << 20

MAX_STORED_BYTES = 64 << 20  # of one tenant's responses
MAX_NAMESPACE_LENGTH = 256  # the name of each of its tools repeats it

MAX_QUESTIONS = 400
MAX_LABELS = 255
MAX_EXAMPLES = 100_000  # that one classifier learns from
MAX_LEARNT_LABELS = 1000


def max_characters(max_model_len: int) -> int:
    """The longest text that is rendered or tokenised. Prose has about four characters to a token."""
    return max(1_000_000, 32 * max_model_len)


MAX_ADAPTER_SETTING = 1024  # of `max_loras` and of `max_lora_rank`
MAX_ADAPTER_NAME_CHARACTERS = 256
