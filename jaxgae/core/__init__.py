"""What every other package shares: records, spaces, masks, errors and the backend's profile."""
