"""The TFLite front end. It reads the flatbuffer through LiteRT's generated schema, and needs no TensorFlow."""
