"""Sessions, records and selection."""
