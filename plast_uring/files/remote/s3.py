"""S3, through s3fs. Ranges are read from a signed link, which takes a fraction of the CPU time of its requests."""

import os
import time
import warnings
from collections.abc import Iterator, Mapping
from typing import Any

import fsspec

from ...config import Config
from ...errors import AccessError, MissingError, printable
from . import urls
from .client import client_of
from .generic import GenericStore
from .retrying import Failure, refusal
from .store import FOLDER, Entry, Listing, Range

_LINK_S = 900  # for which a link holds; it is used for half of that
_REGION = "x-amz-bucket-region"
_ENDPOINT_VARIABLES = ("AWS_ENDPOINT_URL_S3", "AWS_ENDPOINT_URL", "FSSPEC_S3_ENDPOINT_URL", "AWS_PROFILE")


class S3Store(GenericStore):
    def __init__(self, origin: str, config: Config, source: Any, options: Mapping[str, Any]) -> None:
        timeouts = dict.fromkeys(("connect_timeout", "read_timeout"), config.fetch_timeout)
        ours = {"retries": {"total_max_attempts": 1}, "signature_version": "s3v4", **timeouts}
        ours["max_pool_connections"] = config.fetch_concurrency
        settings = ours | dict(options.get("config_kwargs") or {})
        super().__init__(origin, config, source, {**options, "config_kwargs": settings, "skip_instance_cache": True})
        self._bucket = origin.partition("://")[2]
        given = options if isinstance(source, str) else source.storage_options
        given = {**fsspec.config.conf.get("s3", {}), **given, **(given.get("client_kwargs") or {})}
        places = [given.get("endpoint_url"), given.get("profile"), *map(os.environ.get, _ENDPOINT_VARIABLES)]
        self._server = next((urls.split(p).address if urls.is_url(p) else p for p in places if p), None)
        self._by_link = "proxies" not in (given.get("config_kwargs") or {})
        self._region: str | None = None  # the bucket's, once a reply has told it

    def identity(self, url: str) -> Any:
        return [self._server, self._bucket, self.below(url)]

    def probe(self, url: str) -> Entry | None:
        if not self.below(url):
            return None
        try:
            reply = self.call(f"open {url}", lambda: self._request("head_object", Key=self.below(url)))
        except MissingError:
            return None
        return _entry(reply, reply["ContentLength"])

    def listing(self, folder: str, deep: bool) -> Listing | None:
        """A page at a time, so that a failure does not lose those before it."""
        prefix = f"{self.below(folder)}/".lstrip("/")
        asked = {"Prefix": prefix} | ({} if deep else {"Delimiter": "/"})
        found: Listing = {}
        while True:
            try:
                page = self.call(f"list {folder}", lambda: self._request("list_objects_v2", **asked))
            except AccessError as error:
                if "AccessDenied" in str(error) and not found:  # the files may still be readable
                    return None
                raise
            found |= {item["Prefix"][len(prefix) : -1]: FOLDER for item in page.get("CommonPrefixes", ())}
            files = (item for item in page.get("Contents", ()) if not item["Key"].endswith("/"))
            found |= {item["Key"][len(prefix) :]: _entry(item, item["Size"]) for item in files}
            if not page.get("IsTruncated"):
                return found
            asked["ContinuationToken"] = page["NextContinuationToken"]

    def read(self, url: str, entry: Entry, wanted: Range) -> tuple[Iterator[bytes], Entry]:
        start, stop = wanted[:2]
        region = self._region
        links: dict[str, tuple[str, float]] = self.own(f"links in {region}", dict)
        if self._by_link:
            if links.get(url, ("", 0.0))[1] < time.time():
                links[url] = self._link(url, region), time.time() + _LINK_S / 2
            try:
                return client_of(self).read(links[url][0], {}, wanted)[:2]
            except Failure as failure:
                if failure.may_pass or failure.status == 404:
                    raise
                self._region = self._region or failure.headers.get(_REGION)
            if self._region != region:
                return self.read(url, entry, wanted)
        # The link has expired, or the bucket takes none. s3fs has the last word.
        with self.translating():
            reply = self._request("get_object", Key=self.below(url), Range=f"bytes={start}-{stop - 1}")
            content = fsspec.asyn.sync(self.fs.loop, _drain, reply["Body"])
        size = int(reply.get("ContentRange", f"/{len(content)}").rpartition("/")[2])
        content = content if "ContentRange" in reply else content[start:stop]
        if len(content) != stop - start and size == entry.size:
            raise Failure("the reply was cut off")
        links[url] = self._link(url, region) if self._by_link else "", time.time() + _LINK_S / 2
        refusals: list[float] = self.own("refusals", list)
        refusals.append(time.time())
        if self._by_link and len(refusals) > 4 * self.config.fetch_concurrency:
            self._by_link = False
            message = f"{self.origin} refuses signed links, so it is read through s3fs, which is several times slower."
            warnings.warn(printable(f"{message} Allow them in the bucket's policy."), RuntimeWarning, stacklevel=2)
        return iter([content]), _entry(reply, size)

    def make_folder(self, folder: str) -> None:
        """A bucket is never made."""

    def failure(self, error: Exception) -> Failure:
        reply = getattr(error, "response", None) or getattr(error.__cause__, "response", None)
        if isinstance(reply, dict) and (status := reply.get("ResponseMetadata", {}).get("HTTPStatusCode", 0)) >= 300:
            code = "".join(filter(str.isalpha, str(reply.get("Error", {}).get("Code", ""))))
            status = 408 if code == "RequestTimeout" else status
            return refusal(status, reply["ResponseMetadata"].get("HTTPHeaders", {}), code)
        if (name := type(error).__name__) in ("NoCredentialsError", "PartialCredentialsError", "ProfileNotFound"):
            return Failure(f"no credentials were found ({name}); a public bucket takes {{'anon': True}}", 401)
        return Failure("the address is not valid", 400) if name == "ParamValidationError" else super().failure(error)

    def _connect(self) -> Any:
        fs = super()._connect()
        if fs is not self._source:
            fs.retries = 1  # ours heed Retry-After
        return fs

    def _request(self, method: str, **parameters: Any) -> Any:
        reply = self.fs.call_s3(method, Bucket=self._bucket, **self.fs.req_kw, **parameters)
        self._region = reply.get("ResponseMetadata", {}).get("HTTPHeaders", {}).get(_REGION) or self._region
        return reply

    def _link(self, url: str, region: str | None) -> str:
        with self.translating():
            signer = self.own(f"signer in {region}", lambda: self._signer(region))
            return str(signer.url(self.key(url), _LINK_S, **self.fs.req_kw))

    def _signer(self, region: str | None) -> Any:
        """botocore follows a bucket to its region for requests, and signs links for the region that it was given."""
        if region in (None, self.fs.s3.meta.region_name):
            return self.fs
        options: dict[str, Any] = dict(self.fs.storage_options, skip_instance_cache=True)
        options["client_kwargs"] = {**(options.get("client_kwargs") or {}), "region_name": region}
        return type(self.fs)(*self.fs.storage_args, **options)


async def _drain(body: Any) -> Any:
    try:
        return await body.read()
    finally:
        body.close()


def _entry(item: Mapping[str, Any], size: int) -> Entry:
    return Entry(size, item["ETag"].strip('"'), item["LastModified"].timestamp())
