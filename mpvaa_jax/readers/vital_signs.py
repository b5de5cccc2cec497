"""The vital signs among MIMIC's chart events, under one name and unit whichever system charted them."""

import pandas as pd

_SIGNS = {
    "heart rate": ("/min", "211 220045"),
    "respiratory rate": ("/min", "618 220210"),
    "oxygen saturation": ("%", "646 220277"),
    "temperature": ("degC", "676 678 223761 223762"),
    "arterial systolic pressure": ("mmHg", "51 220050 225309"),
    "arterial diastolic pressure": ("mmHg", "8368 220051 225310"),
    "arterial mean pressure": ("mmHg", "52 220052 225312"),
    "non-invasive systolic pressure": ("mmHg", "455 220179"),
    "non-invasive diastolic pressure": ("mmHg", "8441 220180"),
    "non-invasive mean pressure": ("mmHg", "456 220181"),
    "glasgow coma scale, eyes": (None, "184 220739"),
    "glasgow coma scale, verbal": (None, "723 223900"),
    "glasgow coma scale, motor": (None, "454 223901"),
}
VITAL_SIGNS = pd.DataFrame(
    [(item, name, unit) for name, (unit, items) in _SIGNS.items() for item in items.split()],
    columns=["item", "sign", "unit"],
    dtype="string",
).set_index("item")
"""The sign and the unit of each of MIMIC's item ids."""
IN_FAHRENHEIT = ("678", "223761")
