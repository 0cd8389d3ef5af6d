"""Reading `sources.json`: the layouts, column types and delimiter of each pool file."""

import base64
from collections.abc import Collection

import pyarrow as pa

from stepsift.artifacts import Artifacts
from stepsift.data.layouts.layout import Layout
from stepsift.data.records.splitting import FRAGMENT_KEY
from stepsift.data.values import Record
from stepsift.errors import StepsiftError
from stepsift.utils.storage import read_json


def build_mismatch_error(artifacts: Artifacts) -> StepsiftError:
    """Return the error for stored files that come from different versions of the pool."""
    return StepsiftError(
        f"The scores do not match {artifacts.traces}. Run `stepsift score` or `stepsift run` again."
    )


class SourceMetadata:
    """The contents of `sources.json`."""

    def __init__(self, artifacts: Artifacts) -> None:
        self._artifacts = artifacts
        self._files = {file["source"]: file for file in read_json(artifacts.sources)["files"]}
        self.layouts = {
            source: {tuple(layout["keys"]): Layout.model_validate(layout) for layout in file["layouts"]}
            for source, file in self._files.items()
        }
        """The layouts of each source, by the keys of their records."""

    def get_layout(self, source: str, record: Record) -> Layout:
        """Return the layout with which `record`, or the record of which it is a fragment, was read."""
        layouts = self.layouts.get(source, {})
        if layout := layouts.get(tuple(record)):
            return layout
        if FRAGMENT_KEY in record:
            for keys in sorted(layouts, key=len):
                if record.keys() - {FRAGMENT_KEY} <= set(keys):
                    return layouts[keys]
        raise build_mismatch_error(self._artifacts)

    def get_delimiter(self, source: str) -> str | None:
        """Return the delimiter of a CSV or TSV source, and None for other formats."""
        delimiter: str | None = self._files.get(source, {}).get("delimiter")
        return delimiter

    def unify_arrow_schemas(self, sources: Collection[str]) -> pa.Schema | None:
        """Return the column types of `sources`, or of all if it is empty, provided that all have compatible types."""
        serialized_schemas = [
            self._files[source]["arrow_schema"] for source in sorted(sources or self._files)
        ]
        if not all(serialized_schemas):
            return None
        try:
            buffers = (pa.py_buffer(base64.b64decode(text)) for text in serialized_schemas)
            return pa.unify_schemas(list(map(pa.ipc.read_schema, buffers)))
        except pa.ArrowException:
            return None
