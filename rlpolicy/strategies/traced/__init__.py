"""The traced tier on the CPU: a graph recorded as a list of kernel calls on memory that is laid out once."""
