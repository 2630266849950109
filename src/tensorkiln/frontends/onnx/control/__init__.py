"""Control flow, sequences and optionals, lowered to `If` and `Loop` over plain tensors."""
