"""The named data sets, users' own data, and how either is split."""
