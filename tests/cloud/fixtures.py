import os
import shutil
import uuid

import fsspec
import pytest

from tests.cloud.servers import Minio, Relay
from tests.stores import Place

os.environ["AWS_EC2_METADATA_DISABLED"] = "true"


@pytest.fixture(scope="session")
def minio(tmp_path_factory):
    program = shutil.which(os.environ.get("MINIO", "minio"))
    if not program:
        pytest.skip("needs MinIO: `make test-ci` installs it, or put `minio` on the PATH")
    server = Minio(program, tmp_path_factory.mktemp("minio"))
    server.start()
    yield server
    server.stop()


@pytest.fixture
def s3(minio):
    import s3fs

    return s3fs.S3FileSystem(**minio.options, use_listings_cache=False)


@pytest.fixture
def bucket(s3):
    s3.mkdir(name := uuid.uuid4().hex)
    return f"s3://{name}"


@pytest.fixture(
    params=["folder", pytest.param("bucket", marks=[pytest.mark.slow, pytest.mark.exhaustive])]
)
def place(request, monkeypatch):
    """Runs a test on a folder and on MinIO. What lies beside each of its runs must survive."""
    made = Place(request.getfixturevalue("bucket") if request.param == "bucket" else None)
    if made.bucket:
        monkeypatch.setitem(fsspec.config.conf, "s3", request.getfixturevalue("minio").options)
    monkeypatch.setattr(Place, "current", made)
    yield made
    made.assert_foreign_objects_survive()


@pytest.fixture
def relay(minio):
    with Relay(minio.port) as server:
        yield server
        server.on_data = lambda data: None
        server.shutdown()
