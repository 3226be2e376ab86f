"""Tables whose columns have types already: Parquet files, DataFrames, Arrow tables and Hugging Face's Datasets.

The columns that a Dataset's format hides are left out.
"""

from __future__ import annotations

import itertools
import json
from collections.abc import Collection, Iterable, Iterator, Sequence
from typing import IO, Any, NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from gpufeed.base import private
from gpufeed.errors import ConfigError, DataError
from gpufeed.io import locations
from gpufeed.io.locations import Location
from gpufeed.sources.tables import limits
from gpufeed.sources.tables.column import is_text
from gpufeed.sources.tables.embedded import InParquet, InTable
from gpufeed.sources.tables.options import Name, is_dataset, name_key

#: Binary cells that are larger than this on average are files, and no names or categories.
_LONGEST_NAME = 1024
_LONGEST_HASH, _PROBES = 64, 16
_TIMES = ("datetime64", "datetime", "date", "period", "timedelta64")
#: Beside embedded files, only the columns of these names are read, as others may be as large. None means all.
Used = Collection[Name] | None


class Typed(NamedTuple):
    """A column. Where it holds files, its cells are their paths, and its bytes stay where they are."""

    name: str
    cells: pa.ChunkedArray
    is_index: bool = False
    classes: tuple[str, ...] = ()
    embedded: tuple[InParquet | InTable, ...] = ()
    orders: tuple[pa.Array, ...] = ()


def from_parquet(file: IO[bytes], place: Location, used: Used = None) -> list[Typed]:
    import pyarrow.parquet

    try:
        parquet = pyarrow.parquet.ParquetFile(file)
        schema, count = parquet.schema_arrow, parquet.metadata.num_rows
        cells = count * parquet.metadata.num_columns
        limits.check_memory(4 * cells, f"{place}: its {cells:,} cells", "Use a part of it.")
        stores = {field.name: store for field in schema if (store := _in_parquet(parquet, field, place))}
        wanted = [name for name in schema.names if name not in stores and _is_used(name, used)]
        wanted += [f"{name}.path" for name in stores if _has_field(schema.field(name).type, "path")]
        table = parquet.read(wanted if stores else None)
        table.validate(full=True)
        if not stores:
            return _described(table.columns, schema)
        columns = [table[name] if name in table.column_names else _nulls(count) for name in schema.names]
        return _with_stores(columns, schema, [stores.get(name) for name in schema.names])
    except (pa.ArrowException, OSError, ValueError, KeyError) as error:
        raise DataError(f"{place}: the Parquet file is damaged or cut short ({error}). Restore it.") from None


def _in_parquet(parquet: Any, field: pa.Field, place: Location) -> InParquet | None:
    """Where the column's files are, if it holds files."""
    is_struct = _has_field(field.type, "bytes")
    if not is_struct and not _is_binary(field.type):
        return None
    path, about = f"{field.name}.bytes" if is_struct else field.name, parquet.metadata
    leaf = [about.schema.column(number).path for number in range(about.num_columns)].index(path)
    groups = [about.row_group(number) for number in range(about.num_row_groups)]
    chunks = [group.column(leaf) for group in groups]
    sizes = tuple(chunk.total_uncompressed_size for chunk in chunks)
    if not is_struct and sum(sizes) <= _LONGEST_NAME * about.num_rows:
        batches = parquet.iter_batches(_PROBES, columns=[path], use_threads=False)
        if not _holds_files(cell for batch in batches for cell in batch.column(0)):
            return None
    complete = all(chunk.is_stats_set and chunk.statistics.null_count == 0 for chunk in chunks)
    lengths = tuple(group.num_rows for group in groups)
    return InParquet(place, locations.identity(place), path, complete, lengths, sizes)


def from_memory(frame: Any, used: Used = None) -> list[Typed]:
    if is_dataset(frame):
        if frame.format["type"] == "custom":
            raise ConfigError(
                "The Dataset has a transform of its own, but a table is read from the stored values. Remove it with "
                "`dataset.with_format(None)`. Then give its steps to the Pipeline, or apply it once with "
                "`dataset.map`. To run it for each batch, give the Dataset itself to gpufeed.DataLoader.",
                key="path",
            )
        selected = private.selected_rows(frame)
        order = None if selected is None else selected.to_numpy()
        columns = _from_arrow(frame.data, frame.features.arrow_schema.metadata, used, order)
        return [one for one in columns if frame.format["output_all_columns"] or one.name in frame.format["columns"]]
    if not hasattr(frame, "iloc"):
        try:
            table = pa.table(frame)
            return _from_arrow(table, table.schema.metadata, used)
        except (pa.ArrowException, TypeError, ValueError) as error:
            raise DataError(f"The {type(frame).__name__} is not a table ({error}). Give a DataFrame.") from None
    series = [*frame.items(), *_index_levels(frame)]
    table = pa.table([_from_pandas(one) for _, one in series], [str(name) for name, _ in series])
    return [one._replace(is_index=at >= frame.shape[1]) for at, one in enumerate(_from_arrow(table, None, used))]


def _index_levels(frame: Any) -> Iterator[tuple[Any, Any]]:
    """The levels of a DataFrame's index that have a name of their own, or that are times."""
    for number, name in enumerate(frame.index.names):
        level = frame.index.get_level_values(number)
        if name is not None and name not in frame.columns:
            yield name, level.to_series()
        elif name is None and level.inferred_type in _TIMES:
            yield f"__index_level_{number}__", level.to_series()


def _from_arrow(table: Any, metadata: Any, used: Used, order: np.ndarray | None = None) -> list[Typed]:
    stores = [_in_table(table, number, order) for number in range(table.num_columns)]
    columns = []
    for name, cells, store in zip(table.column_names, table.columns, stores, strict=True):
        if store:
            cells = _paths(cells)  # taking rows of the bytes would copy them
        elif any(stores) and not _is_used(name, used):
            cells = _nulls(len(table))
        columns.append(cells if order is None else cells.take(order))
    return _with_stores(columns, pa.schema(table.schema, metadata), stores)


def _in_table(table: Any, number: int, order: np.ndarray | None) -> InTable | None:
    cells = table.column(number)
    is_struct = _has_field(cells.type, "bytes")
    if not is_struct and not (_is_binary(cells.type) and _holds_files(cells)):
        return None
    complete = not (pc.struct_field(cells, "bytes") if is_struct else cells).null_count
    # Pickling the store must not copy the other columns, unless they are in a file.
    own = (table.select([number]), 0) if isinstance(table, pa.Table) else (table, number)
    return InTable(*own, complete, order)


def _with_stores(columns: list[Any], schema: pa.Schema, stores: Sequence[InParquet | InTable | None]) -> list[Typed]:
    return [
        one._replace(cells=_paths(one.cells), embedded=(store,)) if store else one
        for one, store in zip(_described(columns, schema), stores, strict=True)
    ]


def _is_used(name: str, used: Used) -> bool:
    return used is None or name_key(name) in map(name_key, used)


def _nulls(count: int) -> pa.ChunkedArray:
    return pa.chunked_array([pa.nulls(count)])


def _described(columns: list[Any], schema: pa.Schema) -> list[Typed]:
    """With what pandas and Hugging Face have noted of them."""
    about = schema.pandas_metadata
    index = about.get("index_columns", ()) if isinstance(about, dict) else ()
    try:
        features = dict(json.loads(schema.metadata[b"huggingface"])["info"]["features"])
    except (TypeError, KeyError, ValueError):
        features = {}
    return [
        Typed(name, _plain(cells), name in index, _class_names(features.get(name), kind), orders=_orders(cells))
        for name, kind, cells in zip(schema.names, schema.types, columns, strict=True)
    ]


def _orders(cells: pa.ChunkedArray) -> tuple[pa.Array, ...]:
    """The lists of an ordered category's values. Those of other dictionaries are in an order that means nothing."""
    is_ordered = pa.types.is_dictionary(cells.type) and cells.type.ordered
    return without_repeats(chunk.dictionary for chunk in cells.chunks) if is_ordered else ()


def without_repeats(orders: Iterable[pa.Array]) -> tuple[pa.Array, ...]:
    return tuple(order for order, _ in itertools.groupby(orders))


def _class_names(feature: Any, kind: pa.DataType) -> tuple[str, ...]:
    """Those of a ClassLabel, or of a list of them, if the column still holds their numbers."""
    if isinstance(feature, list) and len(feature) == 1:
        feature = {"feature": feature[0]}
    if isinstance(feature, dict) and "feature" in feature:
        feature, kind = feature["feature"], getattr(kind, "value_type", pa.null())
    if not (isinstance(feature, dict) and feature.get("_type") == "ClassLabel" and pa.types.is_integer(kind)):
        return ()
    names = tuple(map(str, feature["names"])) if isinstance(feature.get("names"), list) else ()
    return names if len(set(names)) == len(names) else ()


def _has_field(kind: pa.DataType, name: str) -> bool:
    return pa.types.is_struct(kind) and kind.get_field_index(name) >= 0


def _is_binary(kind: pa.DataType) -> bool:
    return str(kind) in ("binary", "large_binary", "binary_view")


def _holds_files(cells: Iterable[pa.Scalar]) -> bool:
    """Older writers save text as binary, and ids and hashes are binary too. The first cells decide."""
    first = itertools.islice((cell.as_py() for cell in cells if cell.is_valid), _PROBES)
    return any(
        len(data) > _LONGEST_NAME or (len(data) > _LONGEST_HASH and data.decode(errors="ignore").encode() != data)
        for data in first
    )


def _paths(cells: pa.ChunkedArray) -> pa.ChunkedArray:
    if _has_field(cells.type, "path"):
        cells = pc.struct_field(cells, "path")
    return (cells if is_text(cells.type) else _nulls(len(cells))).cast(pa.string())


def _from_pandas(series: Any) -> pa.ChunkedArray:
    if series.dtype == object and any(getattr(value, "ndim", 0) for value in series.dropna()[:1]):
        series = series.map(_as_arrow_takes)
    if series.dtype == "category" and hasattr(series.cat.categories, "left"):  # the intervals of pandas.cut
        series = series.cat.rename_categories(str)
    try:
        cells = pa.array(series, from_pandas=True)
    except (pa.ArrowException, TypeError, ValueError, OverflowError):  # mixed types, or objects such as paths
        cells = pa.array([str(value) for value in series], pa.string(), mask=series.isna().to_numpy(bool))
    return cells if isinstance(cells, pa.ChunkedArray) else pa.chunked_array([cells])


def _as_arrow_takes(cell: Any) -> Any:
    """Arrow takes flat NumPy arrays alone, and drops their masks. The text of any other would lose digits."""
    return cell if not hasattr(cell, "tolist") or (type(cell) is np.ndarray and cell.ndim == 1) else cell.tolist()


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
