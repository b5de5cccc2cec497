"""Says how alike names are: by their letters, or by a sentence encoder."""

import functools
import os
import re
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import numpy as np
from jaxtyping import Float, Int
from scipy import sparse

from mpvaa_jax.errors import InputError

_NAMES_AT_ONCE = 256
_REMEMBERED_NAMES = 1 << 16
_ENCODER_FILES = ("tokenizer.json", "onnx/model.onnx")
_FILLERS = {
    "and", "as", "by", "classified", "condition", "conditions", "disease", "diseases", "disorder", "disorders",
    "due", "elsewhere", "encounter", "for", "in", "nec", "nos", "not", "of", "on", "or", "other", "others", "site",
    "specified", "the", "to", "unspecified", "with",
}  # fmt: skip
"""Words that the titles of classifications are padded with."""
_WITHOUT_ENCODER = "To compare names by their letters, unset data.name_encoder."


def _letter_vectors(known: Sequence[str]) -> Callable[[Sequence[str]], sparse.csr_matrix]:
    """Counts runs of letters, and gives most weight to those that few of the known names have."""
    from sklearn.feature_extraction.text import HashingVectorizer, TfidfTransformer, strip_accents_unicode
    from sklearn.pipeline import make_pipeline

    def words(name: str) -> str:
        return " ".join(
            word for word in re.findall(r"\w+", strip_accents_unicode(name.lower())) if word not in _FILLERS
        )

    runs = HashingVectorizer(analyzer="char_wb", ngram_range=(3, 5), preprocessor=words, alternate_sign=False)
    return make_pipeline(runs, TfidfTransformer()).fit(known).transform


def _encoder_file(encoder: str, name: str) -> Path:
    """Finds a file of a local encoder, or fetches it from the Hugging Face Hub."""
    from huggingface_hub import hf_hub_download

    if os.path.isabs(encoder):
        return Path(encoder, name)
    try:
        return Path(hf_hub_download(encoder, name))
    except (OSError, ValueError) as error:
        raise InputError(
            f"data.name_encoder={encoder} is no folder, and its {name} could not be fetched ({type(error).__name__}). "
            + _WITHOUT_ENCODER
        ) from None


@functools.cache
def _sentence_encoder(encoder: str) -> Callable[[str], Float[np.ndarray, " width"]]:
    """Loads an encoder. A name's vector is the mean of its tokens' states, scaled to length 1."""
    try:
        import onnxruntime
        import tokenizers

        tokenizer_file, network_file = (_encoder_file(encoder, name) for name in _ENCODER_FILES)
    except ImportError:
        raise InputError(
            f"data.name_encoder needs the extra: pip install 'mpvaa-jax[names]'. {_WITHOUT_ENCODER}"
        ) from None
    if not (tokenizer_file.is_file() and network_file.is_file()):
        raise InputError(f"data.name_encoder={encoder} needs {' and '.join(_ENCODER_FILES)}. {_WITHOUT_ENCODER}")
    onnxruntime.disable_telemetry_events()
    try:
        tokenizer = tokenizers.Tokenizer.from_file(tokenizer_file).compile()
        network = onnxruntime.InferenceSession(str(network_file), providers=["CPUExecutionProvider"])
    except Exception as error:  # The errors of onnxruntime share no narrower class.
        raise InputError(f"data.name_encoder={encoder} is damaged ({error}). Fetch it again.") from None

    @functools.lru_cache(_REMEMBERED_NAMES)
    def encode(name: str) -> Float[np.ndarray, " width"]:
        tokens = tokenizer.encode(name, padding=None)
        offered = {"input_ids": tokens.ids, "attention_mask": tokens.attention_mask, "token_type_ids": tokens.type_ids}
        inputs = {port.name: np.array([offered[port.name]], np.int64) for port in network.get_inputs()}
        mean = network.run(None, inputs)[0][0].mean(axis=0)
        return mean / np.linalg.norm(mean)

    return encode


@functools.lru_cache(8)
def _known_vectors(known: tuple[str, ...], encoder: str) -> tuple[Callable[[Sequence[str]], Any], Any]:
    """Gives the function that turns names into vectors, and the known names' vectors as columns."""
    if not encoder:
        by_letters = _letter_vectors(known)
        return by_letters, by_letters(known).T.tocsr()

    def by_meaning(names: Sequence[str]) -> Float[np.ndarray, "names width"]:
        return np.stack([_sentence_encoder(encoder)(name) for name in names])

    return by_meaning, by_meaning(known).T


def nearest_names(
    names: Sequence[str], known: Sequence[str], encoder: str = "", count: int = 1
) -> tuple[Int[np.ndarray, "names nearest"], Float[np.ndarray, "names nearest"]]:
    """Finds the places of the known names that are most like each name, the earliest of equals first, and the cosines.

    Examples:
        >>> nearest_names(["Heart failure, congestive"], ["Asthma", "Congestive heart failure"])
        (array([[1]]), array([[1.]]))
    """
    vectors_of, known_vectors = _known_vectors(tuple(known), encoder)
    places = []
    likeness = []
    for first in range(0, len(names), _NAMES_AT_ONCE):
        cosines = vectors_of(names[first : first + _NAMES_AT_ONCE]) @ known_vectors
        cosines = (cosines if encoder else cosines.toarray()).round(4)
        places.append(np.argsort(-cosines, axis=1, kind="stable")[:, :count])
        likeness.append(np.take_along_axis(cosines, places[-1], axis=1))
    return np.concatenate(places), np.concatenate(likeness)
