"""Pure tensor maths: no classes, no state."""
