"""Writes an integer model as a .tflite flatbuffer, and checks it in LiteRT's interpreter."""
