"""From a Config to objects: the only place where strings become environments and algorithms."""
