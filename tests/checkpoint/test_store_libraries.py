"""Each store's own library, against a server on loopback that gives one answer to everything."""

import asyncio
import http.server
import threading

import pytest

from flytekitplugins_elastic.checkpoint.format.manifest import PIECE_SIZE
from flytekitplugins_elastic.checkpoint.format.messages import CheckpointError, StoreOutageError
from flytekitplugins_elastic.checkpoint.server.blob.store import BlobStore


class Handler(http.server.BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"  # s3fs waits for its "100 Continue".

    def answer(self):
        self.rfile.read(int(self.headers.get("Content-Length", 0)))
        self.server.requests.append(f"{self.command} {self.path}")
        body = f"<Error><Code>{self.server.code}</Code><Message>no</Message></Error>".encode()
        self.send_response(self.server.status)
        for name, value in {"Content-Length": len(body), "Content-Type": "application/xml", "ETag": '"1"'}.items():
            self.send_header(name, str(value))
        self.end_headers()
        self.wfile.write(b"" if self.command == "HEAD" else body)

    do_GET = do_HEAD = do_PUT = do_POST = do_DELETE = answer  # noqa: N815

    def log_message(self, *_):
        pass


@pytest.fixture
def server():
    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        server.url, server.requests, server.code = f"http://127.0.0.1:{server.server_port}", [], "Unknown"
        threading.Thread(target=server.serve_forever, args=(0.01,)).start()
        yield server
        server.shutdown()


def gcsfs(url):
    from gcsfs.core import GCSFileSystem

    return GCSFileSystem(project="test", token="anon", endpoint_url=url), "gs"


def adlfs(url):
    from adlfs import AzureBlobFileSystem

    account = f"AccountName=test;AccountKey=dGVzdA==;BlobEndpoint={url}/test"
    return AzureBlobFileSystem(connection_string=account), "abfs"


def s3fs(url):
    from s3fs import S3FileSystem

    return S3FileSystem(endpoint_url=url, key="test", secret="test", client_kwargs={"region_name": "us-east-1"}), "s3"


def obstore(url):
    from obstore.fsspec import FsspecStore

    from flytekitplugins_elastic.checkpoint.format.obstore_adapter import adapted

    config = {"endpoint": url, "access_key_id": "test", "secret_access_key": "test", "region": "us-east-1"}
    return adapted(FsspecStore("s3", config=config, client_options={"allow_http": True})), "s3"


def errors_from(library, server):
    filesystem, scheme = library(server.url)
    store, uri = BlobStore(lambda _: filesystem), f"{scheme}://bucket/folder"
    for call in (store.names, store.read, lambda uri: store.write(uri, b"data"), store.remove):
        with pytest.raises(CheckpointError, match=uri) as caught:
            asyncio.run(call(uri))
        yield caught.value


@pytest.mark.parametrize("status", [401, 403])
@pytest.mark.parametrize("library", [gcsfs, adlfs, s3fs, obstore])
def test_a_refusal_is_named_and_not_waited_out(server, library, status):
    server.status = status
    for error in errors_from(library, server):
        assert not isinstance(error, StoreOutageError) and "permission denied" in str(error), error


def test_a_wrong_session_token_is_a_refusal_too(server):
    server.status, server.code = 400, "InvalidToken"
    assert "permission denied" in str(next(errors_from(s3fs, server)))


@pytest.mark.parametrize("library", [gcsfs, adlfs, s3fs, obstore])
def test_another_error_may_pass(server, library):
    server.status = 423  # No library retries it, which would take long.
    assert isinstance(next(errors_from(library, server)), StoreOutageError)


def test_obstore_stores_a_piece_in_one_request_so_that_a_kill_leaves_no_parts(server):
    server.status = 200
    filesystem, _ = obstore(server.url)
    asyncio.run(BlobStore(lambda _: filesystem).write("s3://bucket/piece", bytes(PIECE_SIZE)))
    assert server.requests == ["PUT /bucket/piece"]
