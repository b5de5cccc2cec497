"""Units of weight and height, and the values that a patient can have."""

POUND = 0.45359237
"""In kilograms."""
INCH = 2.54
"""In centimetres."""
PLAUSIBLE = {"age": (0.0, 130.0), "weight_kg": (0.2, 700.0), "height_cm": (20.0, 275.0)}
"""The lowest and the highest value that is believed, for each column of the visits."""
