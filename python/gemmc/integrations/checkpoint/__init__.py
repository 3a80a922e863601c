"""The implementation of `gemmc.checkpoint`."""
