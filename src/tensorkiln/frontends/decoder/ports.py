"""What a decoder's graph and its caller agree on. A warm start imports this.

All inputs but the KV cache, which is donated, are int64.
"""

from __future__ import annotations

#: `[batch, length]`.
TOKENS = "tokens"
#: `[batch]`: each row's slot in the KV cache, and the position of its first token.
SLOTS, STARTS = "slots", "starts"
#: `[wanted]`: the places along `length` whose logits are computed.
WANTED = "wanted"
#: `[batch]`, only under LongRoPE: 1 for a row that takes the long frequencies, and else 0.
IS_LONG = "is_long"
#: `[batch, wanted, vocabulary]`, in fp32.
LOGITS = "logits"

#: Keys of the metadata. The last is there only under LongRoPE, and is the longest sequence that is not long.
ARCHITECTURE, CONTEXT, SHORT_CONTEXT = "architecture", "context", "short_context"
#: The artifact's attachment, which holds a `TextSpec`.
TEXT = "text"
