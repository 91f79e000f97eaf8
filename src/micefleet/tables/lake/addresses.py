"""Telling whether a path lies within a table, and which partition it names."""

import os
import re
from collections.abc import Iterable, Mapping
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import dataclass
from typing import Any
from urllib.parse import quote, unquote

import obstore

from micefleet.errors import InputError
from micefleet.locations import Entry, Location

_CATALOG = re.compile(r"iceberg://([\w-]+)/([^/=:@?]+\.[^/=:@?]+)((?:/[^/]+=[^/]*)*)")
_METADATA_FILE = re.compile(r"v?(\d+).*\.metadata\.json(\.gz)?")


@dataclass(frozen=True)
class Address:
    format: str
    #: The table's folder, or its name in a catalog.
    root: Location


def locate(path: str | os.PathLike[str]) -> Location:
    """Like `Location.parse`, but it also takes iceberg://CATALOG/NAMESPACE.TABLE."""
    if not (text := os.fspath(path)).startswith("iceberg://"):
        return Location.parse(text)
    if not _CATALOG.fullmatch(text.rstrip("/")):
        raise InputError(
            "Name a catalog's table as iceberg://CATALOG/NAMESPACE.TABLE, and give the catalog's address and "
            "credentials in the environment."
        )
    return Location(text.rstrip("/"))


def is_catalog(location: Location) -> bool:
    return location.url.startswith("iceberg://")


def url_of(path: str) -> str:
    """Java writes a local path as file:/PATH. Nothing in a path is escaped."""
    return re.sub(r"^file:/*(?=/)", "", path).rstrip("/")


def split_partition(location: Location) -> tuple[Location, dict[str, str]]:
    """TABLE/date=2027-01-01 as the table and the partition."""
    url, pairs = location.url, []
    while "=" in (name := url.rpartition("/")[2]):
        url = url.rpartition("/")[0]
        pairs.append(name.split("=", 1))
    return Location(url), {unquote(name): unquote(value) for name, value in reversed(pairs)}


def folder_names(partition: Mapping[str, Any]) -> str:
    return "/".join(
        f"{quote(name, safe='')}={quote(str(value), safe='')}" for name, value in partition.items()
    )


def enclosing_table(folders: Iterable[Location], below: Location | None = None) -> Address | None:
    """The innermost table that holds any of the folders. Only folders `below` one are looked at, if given."""
    urls = set()
    for folder in folders:
        if is_catalog(folder):
            return Address("iceberg", split_partition(folder)[0])
        url = folder.url
        while url and not url.endswith(":/") and url not in urls and not (below and url == below.url):
            urls.add(url)
            url = url.rpartition("/")[0]
    candidates = [Location(url) for url in sorted(urls, reverse=True)]
    with ThreadPoolExecutor(16) as pool:
        formats = map if all(each.is_local for each in candidates) else pool.map
        found = zip(formats(format_at, candidates), candidates, strict=True)
        return next((Address(format, root) for format, root in found if format), None)


def format_at(folder: Location) -> str | None:
    """The format of the table whose root this is."""
    # Credentials often reach only one prefix of a bucket, and so not the folders above the input.
    with suppress(InputError):
        if children(folder / "_delta_log")[1]:
            return "delta"
        if metadata_files(folder):
            return "iceberg"
        if any(children(folder / ".hoodie")):
            return "hudi"
    return None


def children(folder: Location) -> tuple[list[str], list[Entry]]:
    """The folders and files directly within one; none if it does not exist. Local files have only names."""
    if folder.is_local:
        _, folders, files = next(os.walk(folder.url), ("", [], []))
        return folders, [Entry(name, 0, "") for name in files]
    try:
        with folder._reaching("") as (store, path):
            found = obstore.list_with_delimiter(store, path or None)
    except FileNotFoundError:
        return [], []
    entries = [
        Entry(each["path"].rpartition("/")[2], each["size"], each["e_tag"] or str(each["last_modified"]))
        for each in found["objects"]
        if each["path"] != path
    ]
    return [prefix.rpartition("/")[2] for prefix in found["common_prefixes"]], entries


def metadata_files(root: Location) -> list[str]:
    """An Iceberg table's versions."""
    return [each.key for each in children(root / "metadata")[1] if _METADATA_FILE.fullmatch(each.key)]
