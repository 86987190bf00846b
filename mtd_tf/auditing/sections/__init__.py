"""The sections of every report. A modality brings further ones."""
