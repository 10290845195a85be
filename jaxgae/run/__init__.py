"""The host side of a run: the loop over compiled chunks, evaluation, logs and files."""
