"""Users' files, settings and atomic writes."""
