"""ECG: WFDB records, their beats, and the members that read a beat in its context."""
