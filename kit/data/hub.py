"""Things from the Hugging Face hub, with an error that says why one cannot be had."""

from __future__ import annotations

import itertools
from pathlib import Path
from typing import Any

from kit.errors import InputError


def require_model(name: str, file: str = "config.json") -> None:
    """Fetch one small file, so that a gated, missing or unreachable model is named up front."""
    if Path(name).is_dir():
        if not Path(name, file).is_file():
            raise InputError(f"The folder {name} has no {file}.", "Save with save_pretrained.")
        return
    if Path(name).is_file():
        raise InputError(f"The model {name} is a file.", f"Name the folder that holds its {file}.")
    from huggingface_hub import hf_hub_download

    try:
        hf_hub_download(name, file)
    except (OSError, ValueError) as error:
        raise _explain(name, error) from error


def hub_stream(name: str, config: str | None) -> Any:
    """A data set's training split, or else its first. Streaming spares the download of the rest."""
    from datasets import load_dataset

    try:
        splits = load_dataset(name, config, streaming=True, trust_remote_code=False)
    except (OSError, ValueError, RuntimeError) as error:
        raise InputError(
            f"{name} is no file here, nor a data set that the hub gives: {error}",
            "Check the path, or the name (NAME:CONFIG), the network and HF_TOKEN.",
        ) from error
    return splits["train" if "train" in splits else next(iter(splits))]


def hub_rows(name: str, config: str | None, count: int, seed: int) -> list[dict[str, Any]]:
    rows = hub_stream(name, config).shuffle(seed=seed, buffer_size=count)
    return list(itertools.islice(rows, count))


def _explain(name: str, error: Exception) -> InputError:
    from huggingface_hub import errors

    # The client reports a refusal as "not in the cache" and keeps the answer as the cause.
    answers = (getattr(e, "response", None) for e in (error, error.__cause__))
    status = next((answer.status_code for answer in answers if answer is not None), None)
    missing = (errors.RepositoryNotFoundError, errors.HFValidationError)
    if isinstance(error, errors.GatedRepoError):
        return InputError(
            f"The model {name} is gated.",
            "Accept its terms on its Hugging Face page, and set HF_TOKEN.",
        )
    if isinstance(error, missing) or status == 404:
        return InputError(
            f"The model {name} is missing: there is no such folder, nor such a model on the hub.",
            "Check the name, or set HF_TOKEN if it is private.",
        )
    if status in (401, 403):
        return InputError(
            f"The hub refuses access to the model {name} (HTTP {status}).",
            "Check HF_TOKEN, and that your mirror or proxy serves this model.",
        )
    return InputError(
        f"The hub is unreachable, and the model {name} is not in the cache.",
        "Check the network, HF_ENDPOINT and HF_HUB_OFFLINE, or copy the model into HF_HOME.",
    )
