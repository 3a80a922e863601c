"""The search behind `gemmc.autotune`. Its public names are those of `gemmc.tune`."""
