"""Whatever happens to a run's token cache, the run trains on the tokens of its inputs."""

import shutil

import pytest

from tests.corpora import opened, sentences, write_jsonl
from trainer.data import cache, store


def flip(content, at):
    return content[:at] + bytes([content[at] ^ 1]) + content[at + 1 :]


DAMAGE = {
    "a flipped token": (".bin", lambda content: flip(content, 100)),
    "swapped tokens": (".bin", lambda content: content[50:100] + content[:50] + content[100:]),
    "truncated tokens": (".bin", lambda content: content[:-2]),
    "a flipped length": (".idx", lambda content: flip(content, store.HEADER.size + 4)),
    "an empty index": (".idx", lambda content: b""),
    "a truncated description": (".meta.json", lambda content: content[:20]),
    "no checksum": (".meta.json", lambda content: content.replace(b"crc32c", b"crc32b")),
    **{f"no {suffix}": (suffix, None) for suffix in (".bin", ".meta.json")},
}


@pytest.mark.parametrize("large", [False, True])
@pytest.mark.parametrize("suffix, damage", DAMAGE.values(), ids=DAMAGE)
def test_a_damaged_cache_is_rebuilt(tmp_path, capsys, monkeypatch, suffix, damage, large):
    if large:
        for module in (cache, store):
            monkeypatch.setattr(module, "SCANNED_BYTES", 0)
    text = write_jsonl(tmp_path / "a.jsonl", sentences(20))
    identity = opened(tmp_path, text).identity
    assert opened(tmp_path, text).identity == identity and "rebuilt" not in capsys.readouterr().err
    (file,) = (tmp_path / "run/data").glob(f"*{suffix}")
    sound = file.read_bytes()
    file.write_bytes(damage(sound)) if damage else file.unlink()
    assert opened(tmp_path, text).identity == identity and file.read_bytes() == sound
    assert "is damaged, so it is being rebuilt" in capsys.readouterr().err


def test_another_inputs_cache_is_not_taken_for_this_ones(tmp_path):
    texts = [write_jsonl(tmp_path / f"{n}.jsonl", sentences(20, seed=n)) for n in range(2)]
    identity = opened(tmp_path, texts).identity
    one, other = (file.with_suffix("") for file in (tmp_path / "run/data").glob("*.idx"))
    for suffix in (".bin", ".idx", ".meta.json"):
        shutil.copy(f"{one}{suffix}", f"{other}{suffix}")
    assert opened(tmp_path, texts).identity == identity


def test_a_cache_in_a_bucket_is_verified_without_downloading_its_tokens(tmp_path, cloud):
    text, bucket = write_jsonl(tmp_path / "a.jsonl", sentences(20)), cloud.buckets["corpora"]
    sound = opened(tmp_path, text, data__cache="gs://corpora/cache").train.read(0, 40)["tokens"]
    (name,) = [name for name in bucket.objects if name.endswith(".bin")]
    requests = []
    cloud.interceptors.append(requests.append)
    opened(tmp_path, text, data__cache="gs://corpora/cache")
    assert not [r for r in requests if ".bin" in r.path and "Range" in r.headers]
    bucket.put(name, bytes(len(bucket.objects[name].content)))
    again = opened(tmp_path, text, data__cache="gs://corpora/cache").train.read(0, 40)["tokens"]
    assert (again == sound).all()
