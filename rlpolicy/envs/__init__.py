"""Finding, building and stepping environments."""
