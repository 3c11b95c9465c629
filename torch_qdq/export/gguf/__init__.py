"""The GGUF back end, for llama.cpp. Only `writer` can be imported without the gguf package."""
