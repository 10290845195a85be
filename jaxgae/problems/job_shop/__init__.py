"""The job shop: its instances, dispatching, and the schedules that come of it."""
