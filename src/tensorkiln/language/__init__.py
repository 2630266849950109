"""Language models: a compiled decoder, and the generation of text with it."""
