"""A model of transformers as a GGUF that llama.cpp runs, and such a GGUF under its first names."""

FORMAT = "gguf"
