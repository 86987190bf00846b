"""The config, the run folder, and the workflows that join the rest."""
