"""DataModules, which make a policy's training data and know no algorithm."""
