"""The run folder, and the models and data that are loaded from it."""
