"""The router-to-shard protocol, and the helpers that all of Plimsoll's processes share."""

# Every message is bounded by the step budget, but a large budget passes gRPC's default of 4 MiB.
GRPC_OPTIONS = (("grpc.max_send_message_length", -1), ("grpc.max_receive_message_length", -1))

# No sequence is admitted to a plan that already changes this many entries of block tables. A
# cached prefix costs no tokens of the step's budget, but does cost these.
MAX_TABLE_WRITES = 4096
# The same for the token histories that a plan carries.
MAX_HISTORY_TOKENS = 65_536
# The most tokens whose logprobs a sequence may ask for by id.
MAX_LOGPROB_TOKENS = 512

TABLE_WRITE_BYTES = 16

# In a plan, the token last sampled in the slot. In a result, a row whose logits were not finite.
NO_TOKEN = -1
