"""Vectors that are computed in pieces, by any number of hosts, and kept on disk until they are joined in order."""

import io
from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

import numpy as np
import pandas as pd
from etils import epath
from jaxtyping import Float, Int

_PLACE = "place"
_BLOCK_BYTES = 1 << 26


class Piece(NamedTuple):
    """The vectors of some histories.

    Attributes:
        places: Each one's row in the whole result, rising, [rows].
        ids: A name for each.
        vectors: The vectors, in float32, [rows, width].
    """

    places: Int[np.ndarray, " rows"]
    ids: pd.Index
    vectors: Float[np.ndarray, "rows width"]


def block_rows(width: int) -> int:
    """Says how many vectors to hold in memory at once."""
    return max(1, _BLOCK_BYTES // (4 * width))


def _id_table(piece: Piece) -> pd.DataFrame:
    return piece.ids.to_frame(index=False).assign(**{_PLACE: piece.places})


def _ids_in_order(tables: Sequence[pd.DataFrame]) -> pd.Index:
    ids = pd.concat(tables).sort_values(_PLACE).drop(columns=_PLACE)
    return ids.set_index(list(ids)).index


def join_in_memory(pieces: Iterator[Piece], count: int) -> tuple[Float[np.ndarray, "count width"], pd.Index]:
    """Puts together, as they come, pieces that between them fill every row, and names the rows."""
    vectors = np.zeros((0, 0), np.float32)
    tables: list[pd.DataFrame] = []
    for piece in pieces:
        if len(piece.places) == count:
            list(pieces)  # There is no other piece, but whatever makes them may have warnings left.
            return piece.vectors, piece.ids
        if not tables:
            vectors = np.zeros((count, piece.vectors.shape[1]), np.float32)
        vectors[piece.places] = piece.vectors
        tables.append(_id_table(piece))
    return vectors, _ids_in_order(tables)


def write_pieces(pieces: Iterable[Piece], folder: epath.Path, host: int) -> None:
    """Writes each piece as it comes: its vectors as raw float32, and then its ids and places as Parquet."""
    for number, piece in enumerate(pieces):
        (folder / f"{host}-{number}.float32").write_bytes(piece.vectors.tobytes())
        (folder / f"{host}-{number}.parquet").write_bytes(_id_table(piece).to_parquet())


class WrittenPieces:
    """Reads back what `write_pieces` wrote on all hosts.

    Attributes:
        folder: That folder.
        ids: A name for each history that was found, in the order of the result.
        width: How many entries a vector has.
    """

    def __init__(self, folder: epath.Path) -> None:
        self.folder = folder
        id_files = sorted(file for file in folder.iterdir() if file.suffix == ".parquet")
        tables = [pd.read_parquet(io.BytesIO(file.read_bytes())) for file in id_files]
        self._files = [file.with_suffix(".float32") for file in id_files]
        self._places = [table[_PLACE].to_numpy() for table in tables]
        self.ids = _ids_in_order(tables) if tables else pd.Index([])
        self.width = self._files[0].stat().length // (4 * len(tables[0])) if tables else 0

    def blocks(self) -> Iterator[Float[np.ndarray, "_rows width"]]:
        """Merges the pieces."""
        row_bytes = 4 * self.width
        for first in range(0, len(self.ids), block_rows(self.width)):
            block = np.zeros((min(block_rows(self.width), len(self.ids) - first), self.width), np.float32)
            for path, places in zip(self._files, self._places, strict=True):
                start, stop = np.searchsorted(places, [first, first + len(block)]).tolist()
                if start < stop:
                    with path.open("rb") as file:
                        file.seek(start * row_bytes)
                        vectors = np.frombuffer(file.read((stop - start) * row_bytes), np.float32)
                    block[places[start:stop] - first] = vectors.reshape(-1, self.width)
            yield block
