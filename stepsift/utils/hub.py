"""Translating the errors of Hugging Face Hub requests into messages for the user."""

from collections.abc import Iterator
from contextlib import contextmanager

from stepsift.errors import StepsiftError, TransientError
from stepsift.utils.console import console


@contextmanager
def translate_hub_errors(subject: str, if_missing: str) -> Iterator[None]:
    """Raise StepsiftError for the block's Hub errors, or TransientError for those that a retry may fix.

    `subject` names the model or dataset. `if_missing` is the predicate for a repository that does not exist.
    """
    from huggingface_hub import errors
    from huggingface_hub.utils import disable_progress_bars, logging

    logging.set_verbosity_error()
    if not console.is_terminal:
        disable_progress_bars()
    try:
        yield
    except errors.GatedRepoError as error:
        raise StepsiftError(f"{subject} is gated. Accept its terms and set HF_TOKEN.") from error
    except errors.RevisionNotFoundError as error:
        raise StepsiftError(f"{subject} has no such revision.") from error
    except (errors.RepositoryNotFoundError, errors.HFValidationError) as error:
        raise StepsiftError(f"{subject} {if_missing}. If it is private, set HF_TOKEN.") from error
    except Exception as error:  # huggingface_hub does not wrap the errors of its HTTP client.
        cause = str(error).strip().partition("\n")[0]
        raise TransientError(
            f"{subject} cannot be downloaded from the Hugging Face Hub ({cause}). Check the name and the connection."
        ) from error
