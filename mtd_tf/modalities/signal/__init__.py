"""Signals: float windows in their own unit, such as ECG beats in mV."""
