"""Acting with what was learned, and exporting it."""
