"""All that knows the internals of transformers, peft and accelerate."""
