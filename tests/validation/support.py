"""Ingested parts built directly, so that validate is tested without the ingest stage."""

import pyarrow as pa

from stepsift import schemas
from stepsift.prompt import Prompt
from stepsift.utils.storage import compute_digest, remove_path, write_table


def trace(response, row=1, prompt=None, **columns):
    prompt = (prompt or Prompt.from_question("What is 3 + 4?")).to_json()
    ids = {"id": compute_digest(prompt, response), "question_id": compute_digest(prompt)}
    location = {"source": "pool.jsonl", "row": row, "candidate": 0, "record": "{}"}
    return ids | location | {"prompt": prompt, "response": response} | columns


def write_ingested(artifacts, *parts, rejected=()):
    remove_path(artifacts.ingested)
    artifacts.ingested.mkdir(parents=True)
    for rows in parts:
        write_table(
            pa.Table.from_pylist(rows, schemas.TRACES), artifacts.ingested / f"{compute_digest(rows)}.parquet"
        )
    write_table(pa.Table.from_pylist(list(rejected), schemas.REJECTED), artifacts.ingest_rejected)


class InProcessWorker:
    """Runs the suite in this process, which imports Great Expectations only once."""

    def __init__(self, function, environment=None):
        self._requests = []

    def __enter__(self):
        return self

    def __exit__(self, *exception):
        assert exception[0] or not self._requests

    def submit(self, *arguments):
        self._requests.append(arguments)

    def receive(self):
        from stepsift.validation.suite import check_part

        check_part(*self._requests.pop(0))
