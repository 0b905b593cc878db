"""DataModules, which make experience and know no algorithm."""
