"""Tables whose columns have types already: Parquet files, DataFrames and Arrow tables."""

from __future__ import annotations

from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa

from gpufeed.errors import DataError
from gpufeed.sources.tables import limits

#: The names, the columns, and which names are pandas' index.
Typed = tuple[list[str], list[pa.ChunkedArray], set[str]]


def from_parquet(path: Path) -> Typed:
    import pyarrow.parquet

    try:
        with open(path, "rb") as file:
            parquet = pyarrow.parquet.ParquetFile(file)
            cells = parquet.metadata.num_rows * parquet.metadata.num_columns
            limits.check_memory(4 * cells, f"{path}: its {cells:,} cells", "Use a part of it.")
            table = parquet.read()
        table.validate(full=True)
        return _from_arrow(table)
    except (pa.ArrowException, OSError, ValueError) as error:
        raise DataError(f"{path}: the Parquet file is damaged or cut short ({error}). Restore it.") from None


def from_memory(frame: Any) -> Typed:
    if not hasattr(frame, "iloc"):
        try:
            return _from_arrow(pa.table(frame))
        except (pa.ArrowException, TypeError, ValueError) as error:
            raise DataError(f"The {type(frame).__name__} is not a table ({error}). Give a DataFrame.") from None
    index = [name for name in frame.index.names if name is not None and name not in frame.columns]
    series = [*frame.items(), *((name, frame.index.get_level_values(name).to_series()) for name in index)]
    return [str(name) for name, _ in series], [_plain(_from_pandas(one)) for _, one in series], set(map(str, index))


def _from_arrow(table: pa.Table) -> Typed:
    about = table.schema.pandas_metadata
    index = about.get("index_columns", ()) if isinstance(about, dict) else ()
    columns = [_plain(column) for column in table.columns]
    return table.column_names, columns, {name for name in index if isinstance(name, str)}


def _from_pandas(series: Any) -> pa.ChunkedArray:
    if series.dtype == object and any(getattr(value, "ndim", 0) for value in series.dropna()[:1]):
        series = series.map(_as_arrow_takes)
    try:
        cells = pa.array(series, from_pandas=True)
    except (pa.ArrowException, TypeError, ValueError, OverflowError):  # mixed types, or objects such as paths
        cells = pa.array([str(value) for value in series], pa.string(), mask=series.isna().to_numpy(bool))
    return cells if isinstance(cells, pa.ChunkedArray) else pa.chunked_array([cells])


def _as_arrow_takes(cell: Any) -> Any:
    """Arrow takes flat NumPy arrays alone, and the text of any other would lose digits."""
    return cell if not hasattr(cell, "tolist") or (isinstance(cell, np.ndarray) and cell.ndim == 1) else cell.tolist()


def _with_large_lists(kind: pa.DataType) -> pa.DataType:
    kind = getattr(kind, "storage_type", kind)
    if pa.types.is_list(kind) or pa.types.is_large_list(kind) or pa.types.is_fixed_size_list(kind):
        return pa.large_list(_with_large_lists(kind.value_type))
    return kind


def _plain(cells: pa.ChunkedArray) -> pa.ChunkedArray:
    if pa.types.is_dictionary(cells.type):
        cells = pa.chunked_array([chunk.dictionary_decode() for chunk in cells.chunks], cells.type.value_type)
    if pa.types.is_large_list(kind := _with_large_lists(cells.type)):
        return cells.cast(kind)
    return cells.cast(pa.large_string()) if str(cells.type) == "string_view" else cells
