"""The way to integers for LiteRT Micro, which has neither float ops nor lookups to fall back on."""
