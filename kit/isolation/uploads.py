"""Keeps a Python process from pushing to the Hugging Face Hub or writing to an object store."""

from __future__ import annotations

import functools
import os
import re
from collections.abc import Callable
from contextlib import ExitStack
from typing import Any

from kit.imports import after_import
from kit.isolation import journal

# These seem to succeed, since a Trainer makes its repository before its first step.
_PUSHES = (
    "create_repo", "create_commit", "upload_file", "upload_folder", "upload_large_folder",
    "preupload_lfs_files", "delete_file", "delete_files", "delete_folder", "create_branch",
    "delete_branch", "create_tag", "delete_tag", "super_squash_history", "update_repo_settings",
)  # fmt: skip
# Many a POST only reads. These write: the Hub's, then those of S3 and Google Cloud Storage.
_WRITING_POST = re.compile(
    r"/api/(repos|models|datasets|spaces|buckets|collections)/(?!.*paths-info)|/info/lfs/"
    r"|[?&](uploads|uploadId|delete|uploadType)\b|/(upload|batch)/storage/|/storage/v1/b"
)
# A cloud machine asks for its credentials so, and torchrun meets in etcd.
_HARMLESS_PUT = re.compile(r"/latest/api/token|/v2/keys/")
_finders = ExitStack()


def hold_back_uploads() -> None:
    """Change each library once it is imported."""
    patches = {
        "huggingface_hub.hf_api": _imitate_pushes,
        "http.client": _watch_http_client,
        "httpx": _watch_httpx,
        "httpx2": _watch_httpx,
        "aiohttp": _watch_aiohttp,
    }
    for name, patch in patches.items():
        _finders.enter_context(after_import(name, patch))


def refuse_upload(target: str) -> None:
    journal.refuse(f"The kit stopped your code before it could write to {target}.", os.getpid())


def _imitate_pushes(hub: Any) -> None:
    for name in filter(vars(hub.HfApi).get, _PUSHES):
        setattr(hub.HfApi, name, functools.partialmethod(_push, hub, getattr(hub.HfApi, name)))
        if hasattr(hub, name):
            setattr(hub, name, getattr(hub.api, name))


def _push(api: Any, hub: Any, method: Any, /, *arguments: Any, **options: Any) -> Any:
    import inspect
    from concurrent.futures import Future

    given = dict(zip(inspect.signature(method).parameters, (api, *arguments), strict=False))
    repo_id = (given | options)["repo_id"]
    journal.note("upload", f"the Hub's {repo_id}")
    url = f"{api.endpoint}/{repo_id if '/' in repo_id else f'held-back/{repo_id}'}"
    if method.__name__ == "create_repo":
        return hub.RepoUrl(url, endpoint=api.endpoint)
    oid = "0" * 40
    commit = hub.CommitInfo(
        commit_url=f"{hub.HfApi().endpoint}{url.removeprefix(api.endpoint)}/commit/{oid}",
        commit_message="",
        commit_description="",
        oid=oid,
    )
    done: Future[Any] = Future()
    done.set_result(commit)
    return done if options.get("run_as_future") else commit


def _watch_http_client(client: Any) -> None:
    """urllib, requests and boto3 all go through it."""

    def request(connection: Any, method: str, url: str, *_: Any, **__: Any) -> tuple[str, str]:
        host = connection._tunnel_host or connection.host
        return method, url if "://" in url.partition("?")[0] else f"{host}{url}"

    _watch(client.HTTPConnection, "putrequest", request)


def _watch_httpx(httpx: Any) -> None:
    def request(_: Any, request: Any) -> tuple[str, str]:
        return request.method, str(request.url)

    _watch(httpx.HTTPTransport, "handle_request", request)
    _watch(httpx.AsyncHTTPTransport, "handle_async_request", request)


def _watch_aiohttp(aiohttp: Any) -> None:
    def request(_: Any, method: str, url: Any, *__: Any, **options: Any) -> tuple[str, str]:
        return method, str(url.update_query(options.get("params") or {}))

    _watch(aiohttp.ClientRequest, "__init__", request)


def _watch(owner: type, name: str, request: Callable[..., tuple[str, str]]) -> None:
    original = getattr(owner, name)

    @functools.wraps(original)
    def watched(*args: Any, **kwargs: Any) -> Any:
        method, url = request(*args, **kwargs)
        if _writes(method.upper(), url):
            refuse_upload(re.sub(r"^\w+://([^/]*@)?|\?.*", "", url))  # with no credentials
        return original(*args, **kwargs)

    setattr(owner, name, watched)


def _writes(method: str, url: str) -> bool:
    if method == "POST":
        return bool(_WRITING_POST.search(url))
    return method in ("PUT", "PATCH", "DELETE") and not _HARMLESS_PUT.search(url)
