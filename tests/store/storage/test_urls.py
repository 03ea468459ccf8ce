from pathlib import Path

import pytest

from hpcload import ArgumentError, Field
from hpcload.store import storage


@pytest.mark.parametrize(
    ("given", "name"),
    [
        ("S3://b/a?.npy", "s3://b/a?.npy"),
        (Path("gs://b/x"), "gs://b/x"),
        ("https://me:p@ss@host:8/a%20b?sig=1#top", "https://host:8/a%20b"),
        (" https://me:pass@host/a\n", "https://host/a"),
        ("data/a:b", "data/a:b"),
    ],
)
def test_names(given, name):
    assert Field(given).paths == (name,)


@pytest.mark.parametrize(
    ("given", "cause"),
    [
        ("hf://datasets/a", "hf:// cannot be read.*https://"),
        ("s3a://b/a", "Write s3://"),
        ("ftp://me:hunter2@host/a", "ftp:// cannot be read.*Mount it"),
        ("s3://me:hunter2@b/a", "usual variables"),
        ("az://b/a?sv=1&sig=hunter2", "usual variables"),
        ("https://me:hunter2/x@host/a", "no valid host"),
        (["https://h/get?id=hunter2", "https://h/get?id=2"], "different queries"),
        (["s3://b/a", "a"], "all be local"),
    ],
)
def test_refusals_show_no_secret(given, cause):
    with pytest.raises(ArgumentError, match=cause) as caught:
        Field(given)
    assert "hunter2" not in str(caught.value)


def test_common_folder():
    assert storage.common_folder(["s3://b/x/1", "s3://b/x/12"]) == "s3://b/x"
    assert storage.common_folder(["s3://a/x", "s3://b/x"]) == "s3://"
