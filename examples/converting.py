"""What the converters share: counting the rows that they leave out, and writing tables without overwriting any."""

from collections import Counter
from pathlib import Path

import pandas as pd


def leave_out(rows: pd.DataFrame, unwanted: pd.Series, reason: str, tally: Counter[str]) -> pd.DataFrame:
    """Drops rows, and counts them.

    Args:
        rows: A table.
        unwanted: Whether to drop each row.
        reason: What the dropped rows are, such as "visits without a month".
        tally: The counts so far, which this adds to.

    Returns:
        The other rows.
    """
    tally[f"Left out {reason}"] += int(unwanted.sum())
    return rows[~unwanted]


def print_tally(tally: Counter[str]) -> None:
    """Prints each count that is not zero.

    Args:
        tally: The counts, by what they count.
    """
    for what, count in tally.items():
        if count:
            print(f"{what}: {count:,}")


def write_tables(tables: dict[str, pd.DataFrame], out: Path) -> None:
    """Writes each table as `out/<name>.csv`, and prints its size.

    Args:
        tables: The tables by name. A name such as `labels/death` puts its table in a folder.
        out: The folder to write to.

    Raises:
        FileExistsError: One of the files is there with other contents. Then nothing is written.
    """
    contents = {name: table.to_csv(index=False).encode() for name, table in tables.items()}
    for name, content in contents.items():
        path = out / f"{name}.csv"
        if path.exists() and path.read_bytes() != content:
            raise FileExistsError(f"{path} holds something else, and would be overwritten. Choose a new folder.")
    for name, content in contents.items():
        path = out / f"{name}.csv"
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(content)
        print(f"{path}: {len(tables[name]):,} rows")
