"""Made-up codes and words. A number means the same at every seed and size."""

import itertools

import numpy as np
from jaxtyping import Int

CONDITIONS = {
    "4280": "Congestive heart failure",
    "4019": "Essential hypertension",
    "25000": "Diabetes mellitus",
    "42731": "Atrial fibrillation",
    "5859": "Chronic kidney disease",
    "496": "Chronic airway obstruction",
    "41401": "Coronary atherosclerosis",
    "5715": "Cirrhosis of liver",
    "2449": "Acquired hypothyroidism",
    "2859": "Anemia",
    "49390": "Asthma",
    "311": "Depressive disorder",
}
"""The chronic conditions, by their real ICD-9 codes. They are the first diagnoses of the dictionary."""
_SYLLABLES = np.array([consonant + vowel for consonant, vowel in itertools.product("bdfklmnprtvz", "aeiou")], object)
_WORD_STRIDE = 7919
"""A prime, so that neighbouring numbers get unlike words, and no two get the same."""
_FIRST_WORD = 13
_CODE_STRIDE = 37
"""Spreads neighbouring numbers over a coding system's range."""


def made_up_words(numbers: Int[np.ndarray, " words"], ending: str) -> np.ndarray:
    """Spells numbers as words of three syllables."""
    base = len(_SYLLABLES)
    scrambled = numbers * _WORD_STRIDE + _FIRST_WORD
    first = _SYLLABLES[scrambled % base]
    second = _SYLLABLES[scrambled // base % base]
    third = _SYLLABLES[scrambled // base**2 % base]
    return first + second + third + ending


def dictionary(kind: str, size: int) -> tuple[np.ndarray, np.ndarray]:
    """Makes codes in the form of ICD-9 or NDC, at least as many as there are conditions, and their names."""
    numbers = np.arange(size)
    if kind == "medication":
        codes = np.array([f"{90_000_000_000 + number:011d}" for number in numbers], object)
        return codes, made_up_words(numbers // 2, "mab")  # Each drug has two codes, as real ones have several.
    if kind == "procedure":
        codes = np.array([f"{100 + number * _CODE_STRIDE % 9800:04d}" for number in numbers], object)
        return codes, made_up_words(numbers, "plasty")
    codes = np.array([f"{50_000 + number * _CODE_STRIDE % 49_000}" for number in numbers], object)
    names = made_up_words(numbers, "osis") + np.where(numbers % 3 == 0, ", unspecified", "")
    codes[: len(CONDITIONS)] = list(CONDITIONS)
    names[: len(CONDITIONS)] = list(CONDITIONS.values())
    return codes, names
