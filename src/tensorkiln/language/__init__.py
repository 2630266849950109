"""Language models: text in and text out, around a compiled decoder. `model` is the way in."""
