"""Units of weight and height, and the values that a patient can have."""

import numpy as np
import pandas as pd
from jaxtyping import Float

from mpvaa_jax.errors import unknown
from mpvaa_jax.readers.tables.reading import Reading
from mpvaa_jax.records import categories

POUND = 0.45359237
"""In kilograms."""
INCH = 2.54
"""In centimetres."""
PLAUSIBLE = {"age": (0.0, 130.0), "weight_kg": (0.2, 700.0), "height_cm": (20.0, 275.0)}
"""The lowest and the highest value that is believed, for each column of the visits."""
NO_UNIT = "none"

# Each unit goes by its names, its UCUM codes, and the ids of OMOP's concepts for those.
_WEIGHTS = {
    1.0: "kg kgs kilo kilos kilogram kilograms 9529",
    0.001: "g gm gram grams 8504",
    1e-6: "mg milligram milligrams 8576",
    POUND: "lb lbs pound pounds [lb_av] [lb_us] 8739",
    POUND / 16: "oz ounce ounces [oz_av] 9373",
    POUND * 14: "st stone stones [stone_av] 9410",
}
_HEIGHTS = {
    1.0: "cm centimeter centimeters centimetre centimetres 8582",
    0.1: "mm millimeter millimeters millimetre millimetres 8588",
    100.0: "m meter meters metre metres 9546",
    INCH: "in inch inches [in_i] [in_us] [in_br] 8533 9326 9327 9330",
    INCH * 12: "ft foot feet [ft_i] [ft_us] [ft_br] 9305 9306 9307",
}
_SIZES = {
    measure: {name: size for size, names in units.items() for name in names.split()}
    for measure, units in (("weight_kg", _WEIGHTS), ("height_cm", _HEIGHTS))
}


def unit_sizes(unit: pd.Categorical, measure: str, reading: Reading) -> Float[np.ndarray, " rows"]:
    """Gives how many kilograms or centimetres each unit is, or NaN for an unknown one, which it notes for a warning.

    Examples:
        >>> unit_sizes(pd.Categorical(["G", "UCUM/kg", "cm", None]), "weight_kg", Reading()).tolist()
        [0.001, 1.0, nan, nan]
    """
    sizes = dict(_SIZES[measure])
    for item in reading.options.units:
        written, _, meant = item.lower().rpartition("=")
        if meant in _SIZES[measure]:
            sizes[written] = _SIZES[measure][meant]
        elif not any(meant in known for known in _SIZES.values()):
            raise unknown("unit in data.units:", meant, ["kg", "g", "lb", "oz", "st", "cm", "mm", "m", "in", "ft"])
    unit = categories.relabel(unit, lambda names: names.str.lower().str.removeprefix("ucum/").str.rstrip("."))
    unit = categories.choose(unit.isna(), categories.constant(NO_UNIT, len(unit)), unit)
    size = categories.per_row(unit, categories.labels(unit).map(sizes).to_numpy(float, na_value=np.nan), np.nan)
    noun, _, standard = measure.partition("_")
    message = (
        f"A {noun} is left out if its unit is not known: {{values}}. "
        f"Say what each is, as in data.units={NO_UNIT}={standard}."
    )
    reading.note_odd(message, unit[np.isnan(size)])
    return size
