"""An append-only log of completions, from which an interrupted evaluation resumes."""

from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

import orjson

from stepsift.evaluation.generation.request import Completion
from stepsift.utils.storage import compute_digest


@dataclass(frozen=True)
class Journal:
    """One checksummed JSON line for each completion. Several processes may append at once."""

    path: Path

    def read(self) -> dict[str, Completion]:
        """Return the completions by key. A partial or corrupt line is skipped."""
        completions = {}
        with suppress(FileNotFoundError), self.path.open("rb") as lines:
            for line in lines:
                with suppress(ValueError, TypeError):
                    fields, checksum = orjson.loads(line)
                    if compute_digest(fields) == checksum:
                        completions[fields[0]] = Completion(*fields)
        return completions

    def append(self, completion: Completion) -> None:
        fields = [completion.key, completion.text, int(completion.n_tokens), bool(completion.finished)]
        with self.path.open("ab") as file:
            # The line break comes first, so that this line does not continue a partial one.
            file.write(b"\n" + orjson.dumps([fields, compute_digest(fields)]))

    def delete(self) -> None:
        self.path.unlink(missing_ok=True)
